// The summary, the search and the theme.

function drawSummary() {
  const { plan, ranks, sites } = report;
  const chips = [
    plan.quant === "none" ? "unquantized" : plan.quant,
    `rank ${plan.rank}`,
    plan.dora && "DoRA",
    ...["tp", "pp", "dp"].map((axis) => plan[axis] > 1 && `${axis} ${plan[axis]}${axis === "tp" && plan.sp ? " + sp" : ""}`),
    plan.microbatches > 1 && `${plan.microbatches} micro-batches`,
    plan.pp > 1 && plan.schedule,
    `recompute ${plan.recompute}`,
    `batch ${report.batch_shape.join(" × ")}`,
  ];
  find("#plan").append(...chips.filter(Boolean).map((chip) => html("li", {}, chip)));
  withDetails(find("#plan"), () => ["Plan", Object.entries(plan).map(
    ([key, value]) => [key, typeof value === "object" ? JSON.stringify(value) : value])]);

  const quantized = sites.filter((site) => site.format !== "none").length;
  const sharded = sites.filter((site) => site.shard).length;
  const limit = memoryPeak <= (memoryLimit ?? Infinity) ? "" : `does not fit in ${bytes(memoryLimit)}, `;
  const where = ranks.length > 1 ? `on the fullest of ${ranks.length} ranks` : "on one rank";
  const basis = report.unmeasured_gpu ? "unmeasured" : "estimated";
  const unit = report.has_tokens ? "Tokens" : "Rows";
  const free = report.must_recompute ? "only by recomputing, which these figures leave out" : "in the memory that was free";
  const room = memoryLimit === null ? free : `in ${bytes(memoryLimit)}`;
  const figures = [
    ["Fits", report.fits === null ? "unknown" : report.fits ? "yes" : "no", room],
    [`${unit}/s`, count(Number(report.tokens_per_s.toPrecision(3))), `${basis}, on ${report.device.name}`],
    ["Epoch", duration(report.epoch_seconds), `${basis}, for ${count(report.epoch_rows)} rows`],
    ["Peak memory", bytes(memoryPeak), `${basis}, ${limit}${where}`],
    ["Step time", seconds(report.step_seconds), `${basis}, on ${report.device.name}`],
    ["Linears", count(sites.length), `${count(quantized)} quantized${plan.tp > 1 ? `, ${count(sharded)} sharded` : ""}`],
    plan.pp > 1 && ["Pipeline idle", percent(report.idle_share), `${report.stages.length} stages`],
    ["Skipped", count(report.skipped.length), "listed below, with reasons"],
  ];
  find("#figures").append(...figures.filter(Boolean).map(([label, value, note]) =>
    html("div", {}, html("dt", {}, label), html("dd", {}, html("b", {}, value), note))));
  find("#figures").after(...report.omissions.map((text) => html("p", { class: "omission" }, text)));
  find("footer").textContent = `${report.kernel}. Shapes are those of one micro-batch on the first rank.`;
}

function search() {
  const rows = Object.keys(TABLES).map((name) => [name, drawTable(name)]);
  if (graphView.panes.length) drawGraphs();
  const found = [["graph", document.querySelectorAll(".node.hit").length], ...rows].filter(([, n]) => n);
  const links = found.map(([name, n]) => html("a", { href: `#${name}` }, `${name} ${count(n)}`));
  find("#found").replaceChildren(...(!searchWords().length ? [] : links.length ? links : ["no match"]));
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

drawSummary();
drawMemory();
drawTimeline();
Object.keys(TABLES).forEach(drawTable);
setUpGraph();
find("#search").addEventListener("input", search);
find("#search").addEventListener("keydown", (event) => event.key === "Enter" && find("#found a")?.click());
find("#theme").addEventListener("click", switchTheme);
find("#details button").addEventListener("click", hideDetails);
addEventListener("resize", scaleGraphs);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") hideDetails();
  if (event.key === "/" && event.target !== find("#search")) {
    event.preventDefault();
    find("#search").focus();
  }
});
