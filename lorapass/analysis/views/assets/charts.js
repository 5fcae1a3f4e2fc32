// Memory for each rank, and the pipeline's timeline.

const MEMORY_PARTS = [
  ["weights", "#2f6fed", (rank) => rank.weight_bytes],
  ["adapter", "#3fa34d", (rank) => rank.adapter_bytes],
  ["optimizer", "#14a8b8", (rank) => rank.optimizer_bytes],
  ["gradients", "#c85bc0", (rank) => rank.gradient_bytes],
  ["activations", "#e8820c", (rank) => rank.activation_bytes],
  ["other", "#8a94a6", (rank) => rank.buffer_bytes + rank.overhead_bytes],
];

const memoryPeak = largest(report.ranks.map((rank) => rank.peak_bytes));
const memoryLimit = report.memory_bytes ?? report.device.memory;

const track = (label, pieces, end) =>
  html("div", { class: "track" }, html("span", {}, label), html("div", {}, pieces), html("b", {}, end));

/** Ranks of one pipeline rank whose peaks read the same share a bar: that of the fullest. */
function drawMemory() {
  const chart = find("#memory .chart");
  // A limit that is far away would only squeeze the bars.
  const showsLimit = memoryLimit !== null && memoryLimit < 2 * memoryPeak;
  const most = Math.max(memoryPeak, showsLimit ? memoryLimit : 1);
  const parts = MEMORY_PARTS.filter(([, , size]) => report.ranks.some(size));
  find("#memory .legend").append(...parts.map(([label, colour]) => legendKey(label, colour)));
  if (showsLimit) find("#memory .legend").append(legendKey("limit", "var(--ink)", "stripe"));
  for (const ranks of groupBy(report.ranks, (rank) => `${rank.pp} ${bytes(rank.peak_bytes)}`)) {
    const rank = ranks.reduce((a, b) => (b.peak_bytes > a.peak_bytes ? b : a));
    const label = `${ranks.length > 1 ? "ranks" : "rank"} ${spans(ranks.map((each) => each.rank))}`;
    const pieces = parts.map(([part, colour, size]) =>
      html("i", { title: `${part}: ${bytes(size(rank))}`, "--colour": colour, "--width": size(rank) / most }));
    if (showsLimit) pieces.push(html("i", { class: "limit", "--left": memoryLimit / most }));
    const bar = track(label, pieces, bytes(rank.peak_bytes));
    bar.classList.toggle("over", rank.peak_bytes > (memoryLimit ?? Infinity));
    chart.append(withDetails(bar, () => [label, [
      ["Coordinate", ["tp", "pp", "dp"].map((axis) => `${axis} ${spans(ranks.map((each) => each[axis]))}`).join(" · ")],
      ["Peak", `${bytes(rank.peak_bytes)} (${count(rank.peak_bytes)} bytes on rank ${rank.rank})`],
      ["Of that", parts.map(([part, , size]) => `${part}: ${bytes(size(rank))}`)],
      ["Recomputed blocks", rank.recomputed_blocks],
      ["Work in a step", flops(rank.flops)],
    ]]));
  }
}

function drawTimeline() {
  const chart = find("#timeline .chart");
  if (!report.timeline.length) return chart.append(nothing("No estimate: see what is skipped."));
  const end = largest(report.timeline.map((work) => work.end), Number.MIN_VALUE);
  find("#timeline .legend").append(
    legendKey("forward", "var(--muted)", "tint"), legendKey("backward", "var(--muted)"),
    html("li", {}, report.plan.pp > 1 ? "colour: stage · number: micro-batch" : "number: micro-batch"));
  const lanes = groupBy(report.timeline, (work) => work.pp_rank).sort((a, b) => a[0].pp_rank - b[0].pp_rank);
  for (const lane of lanes) {
    const busy = sum(lane.map((work) => work.end - work.start)) / end;
    chart.append(track(`pp rank ${lane[0].pp_rank}`, lane.map((work) => workBlock(work, end)), `${Math.round(100 * busy)}% busy`));
  }
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => html("span", {}, share ? seconds(share * end) : "0"));
  chart.append(fill(track("", ticks, ""), { class: "track axis" }, []));
}

function workBlock(work, end) {
  const title = `${work.phase} of micro-batch ${work.microbatch}`;
  const block = html("i", {
    class: `work ${work.phase}`, title, "--colour": stageColour(work.stage),
    "--left": work.start / end, "--width": (work.end - work.start) / end,
  }, html("span", {}, String(work.microbatch)));
  return withDetails(block, () => [title, [
    ["Stage", `${work.stage}, on pp rank ${work.pp_rank}`],
    ["Starts", seconds(work.start)],
    ["Takes", seconds(work.end - work.start)],
  ]]);
}
