// Sites, collectives and what was skipped. Rows that differ only in a layer's number are folded.

const LAYER_NUMBER = /(?<![^. ])\d+(?![^. ])/g;
const sizeOf = (collective) => bytes(collective.bytes);

function fusionOf(collective) {
  const where = [collective.mc2 && "on one host", collective.mc2_across_hosts && "across hosts"];
  return where.filter(Boolean).join(", ") || "–";
}

// The columns between a row's name and its stages.
const TABLES = {
  sites: {
    shape: (site) => site.shape.join(" × "),
    format: (site) => site.format,
    rank: (site) => String(site.rank || "–"),
    ...(report.plan.tp > 1 && { shard: (site) => site.shard ?? "–" }),
  },
  collectives: {
    kind: (each) => each.kind,
    phase: (each) => each.phase,
    group: (each) => each.group,
    size: sizeOf,
    "calls a step": (each) => count(each.calls),
    "fused (MC2)": fusionOf,
  },
  skipped: { pass: (skip) => skip.pass, reason: (skip) => skip.reason },
};

/** "a.q + a.k" as "a.q + k". */
function withoutRepeats(name) {
  const [first, ...rest] = name.split(" + ");
  const path = first.slice(0, first.lastIndexOf(".") + 1);
  return [first, ...rest.map((each) => (each.startsWith(path) ? each.slice(path.length) : each))].join(" + ");
}

/** Returns how many rows the search leaves. */
function drawTable(name) {
  const columns = Object.entries(TABLES[name]);
  const cellsOf = (row) => columns.map(([, cell]) => cell(row));
  const words = searchWords();
  const all = report[name];
  const rows = all.filter((row) => matches(words, [row.name, ...cellsOf(row)]));
  const hasStages = report.plan.pp > 1 && name !== "skipped";
  const general = (row) => row.name.replace(LAYER_NUMBER, "*");
  const lines = groupBy(rows, (row) => JSON.stringify([general(row), cellsOf(row)])).map((alike) => {
    const names = [...new Set(alike.map((row) => row.name))];
    const title = withoutRepeats(names.length > 1 ? general(alike[0]) : names[0]);
    const cells = cellsOf(alike[0]);
    const stages = hasStages ? spans(alike.map((row) => row.stage)) : null;
    const line = html("tr", {},
      html("td", {}, html("code", {}, title), alike.length > 1 && html("small", {}, `×${alike.length}`)),
      cells.map((cell, index) => html("td", { class: columns[index][0] === "reason" ? "prose" : "" },
        columns[index][0] === "shard" && cell in report.shard_keys &&
          html("i", { "--colour": report.shard_keys[cell].colour }),
        cell)),
      hasStages && html("td", {}, stages));
    return withDetails(line, () => [title, [
      ...columns.map(([label], index) => [label, cells[index]]),
      ["Stages", stages],
      ["Bytes", alike[0].bytes ? `${count(alike[0].bytes)} each, ${count(sum(alike.map((row) => row.bytes * row.calls)))} in a step` : null],
      ["Runs as one op with", name === "sites" ? siblingsOf(alike[0].name) : null],
      ["Names", names.length > 1 ? names.map(withoutRepeats) : null],
    ]]);
  });
  const header = ["name", ...columns.map(([label]) => label), ...(hasStages ? ["stages"] : [])];
  find(`#${name} .count`).textContent = words.length ? `${count(rows.length)} of ${count(all.length)}` : count(all.length);
  find(`#${name} .rows`).replaceChildren(lines.length
    ? html("table", {}, html("thead", {}, html("tr", {}, header.map((label) => html("th", {}, label)))), html("tbody", {}, lines))
    : nothing(all.length ? "Nothing matches the search." : "None."));
  return rows.length;
}

function siblingsOf(site) {
  const group = report.fused.find((names) => names.includes(site)) ?? [];
  return group.filter((name) => name !== site).map((name) => name.split(".").at(-1));
}
