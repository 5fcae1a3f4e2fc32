// The graph before and after a pass, side by side.

const LETTER = { title: 7.3, small: 6.1, most: 44 };
const LEAST_READABLE_SCALE = 0.72;
// `pass` 0 compares the trace with the last graph. `zoom` is null until the reader sets it.
const graphView = { pass: 0, zoom: null, panes: [] };
const siteByName = new Map(report.sites.map((site) => [site.name, site]));

const currentScope = () => report.scopes[find("#scope").selectedIndex];
const boxesAfter = (pass) => currentScope().graphs[pass].boxes.map((number) => report.boxes[number]);
const sidesOf = (pass) => (pass ? [pass - 1, pass] : [0, report.passes.length - 1]);
const isOp = (box) => box.style === "op" || box.style === "minor";
const essence = (box) => [box.title, box.constants, box.type, box.note, box.recomputed].join();
const boxTexts = (box) => [box.id, box.title, box.note, box.type, box.constants, ...box.sites];
const clipped = (text) => (text.length > LETTER.most ? `${text.slice(0, LETTER.most - 1)}…` : text);

/** For each box that `others` lack or have in another form: `absent`, or "changed". */
function differences(boxes, others, absent) {
  const known = new Map(others.map((box) => [box.id, essence(box)]));
  const differing = boxes.filter((box) => isOp(box) && known.get(box.id) !== essence(box));
  return new Map(differing.map((box) => [box, known.has(box.id) ? "changed" : absent]));
}

function setUpGraph() {
  if (!report.passes.length) {
    find("#graph .compare").replaceWith(nothing("No graph was traced: see what is skipped."));
    find("#graph .bar").replaceChildren(find("#graph h2"));
    return;
  }
  find("#scope").append(...report.scopes.map((scope) => html("option", {}, scope.label)));
  find("#colouring").parentNode.hidden = report.plan.pp === 1;
  if (report.plan.pp > 1 && report.plan.tp === 1) find("#colouring").value = "stage";
  for (const control of ["#scope", "#colouring", "#minor"]) {
    find(control).addEventListener("change", drawGraphs);
  }
  for (const [button, factor] of [["#zoom-out", 0.8], ["#zoom-in", 1.25], ["#zoom-fit", null]]) {
    find(button).addEventListener("click", () => zoomGraphs(factor));
  }
  find("#passes").append(...report.passes.map(passButton));
  drawGraphs();
}

function passButton(pass, index) {
  const button = html("button", { type: "button" }, html("span", {}, index ? pass.name : "all passes"), html("small"));
  button.addEventListener("click", () => {
    graphView.pass = index;
    drawGraphs();
  });
  return button;
}

/** Dims the passes that leave this part of the model alone, and shows how many ops each adds. */
function markPassButton(button, pass) {
  const [before, after] = sidesOf(pass).map((side) => boxesAfter(side));
  const change = after.filter(isOp).length - before.filter(isOp).length;
  button.setAttribute("aria-current", pass === graphView.pass);
  button.classList.toggle("idle", !differences(before, after).size && !differences(after, before).size);
  find("small", button).textContent = change ? `${change > 0 ? "+" : "−"}${Math.abs(change)}` : "";
}

function drawGraphs() {
  const { pass } = graphView;
  const [first, second] = sidesOf(pass);
  const [before, after] = [boxesAfter(first), boxesAfter(second)];
  const marks = pass
    ? [differences(before, after, "removed"), differences(after, before, "added")]
    : [new Map(), new Map()];
  [...find("#passes").children].forEach(markPassButton);
  const name = report.passes[pass].name;
  graphView.panes = [
    drawPane(find("#before"), pass ? `Before ${name}` : "As traced", first, marks[0]),
    drawPane(find("#after"), pass ? `After ${name}` : "After all passes", second, marks[1]),
  ];
  drawGraphLegend([...before, ...after], marks.flatMap((each) => [...each.values()]));
  graphView.zoom = null;
  scaleGraphs();
  searchGraphs();
}

/** Unless they are wanted, minor ops give way to edges from their sources to their readers. */
function visibleNodes(boxes, marks) {
  const words = searchWords();
  const onlyMinorDiffer = [...marks.keys()].every((box) => box.style === "minor");
  const standIns = new Map();
  const nodes = [];
  for (const box of boxes) {
    const sources = [...new Set(box.sources.flatMap((id) => standIns.get(id) ?? []))];
    const isWanted = find("#minor").checked || (onlyMinorDiffer && marks.has(box)) ||
      (words.length && matches(words, [box.title]));
    if (box.style === "minor" && !isWanted) {
      standIns.set(box.id, sources);
      continue;
    }
    const [title, ...rest] = [box.title, box.note, box.type].filter(Boolean).map(clipped);
    const width = largest(rest.map((line) => line.length * LETTER.small), title.length * LETTER.title);
    nodes.push({ box, sources, lines: [title, ...rest], width: width + 24, height: 23 + 13 * rest.length });
    standIns.set(box.id, [nodes.at(-1)]);
  }
  return nodes;
}

function drawPane(figure, title, pass, marks) {
  const boxes = boxesAfter(pass);
  const leftOut = currentScope().graphs[pass].left_out;
  const tally = groupBy(marks.values(), (mark) => mark).map((same) => `${same.length} ${same[0]}`);
  const notes = [`${boxes.filter(isOp).length} ops`, ...tally];
  if (leftOut) notes.push(`${count(leftOut)} more are not drawn: --dot has them`);
  find("figcaption", figure).replaceChildren(html("b", {}, title), notes.join(" · "));
  const canvas = find(".canvas", figure);
  const nodes = visibleNodes(boxes, marks);
  if (!nodes.length) {
    canvas.replaceChildren(nothing("This part has no ops of its own here."));
    return { canvas, nodes };
  }
  const { width, height, edges } = layOut(nodes);
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}` },
    svg("path", { class: "edges", d: edges.map((edge) => edge.path).join("") }),
    nodes.map((node) => (node.element = drawNode(node, marks.get(node.box)))));
  canvas.replaceChildren(picture);
  return { canvas, nodes, picture, width, height };
}

function drawNode({ box, lines, x, y, width, height }, mark) {
  const byStage = find("#colouring").value === "stage" && box.stage !== null;
  const shard = find("#colouring").value === "shard" ? box.shard : "whole";
  const element = svg("g", {
      class: ["node", box.style, mark ?? "", box.recomputed ? "recomputed" : ""].join(" "),
      transform: `translate(${x - width / 2} ${y - height / 2})`,
      role: "button",
      "--colour": byStage ? stageColour(box.stage) : report.shard_keys[shard].colour,
    },
    svg("title", {}, [box.title, ...box.sites].join("\n")),
    box.style === "layers" && svg("rect", { class: "body", x: 4, y: -4, width, height, rx: 6 }),
    Boolean(mark) && svg("rect", { class: "mark", x: -3, y: -3, width: width + 6, height: height + 6, rx: 9 }),
    svg("rect", { class: "body", width, height, rx: box.style === "port" ? height / 2 : 6 }),
    box.stage !== null && box.style !== "port" &&
      svg("rect", { class: "stage", x: 3.5, y: 4, width: 3.5, height: height - 8, rx: 1.75, "--colour": stageColour(box.stage) }),
    lines.map((line, index) => svg("text", { class: index ? "small" : "", x: width / 2 + 1, y: 15.5 + 13 * index }, line)));
  return withDetails(element, () => describeBox(box, mark));
}

function describeBox(box, mark) {
  const sites = box.sites.map((name) => {
    const site = siteByName.get(name);
    if (!site) return name;
    return `${name}: ${site.shape.join(" × ")}, ${site.format}, ${site.rank ? `rank ${site.rank}` : "no adapter"}`;
  });
  const traffic = report.collectives.filter((each) => each.name === box.sites.join(" + "));
  return [box.title, [
    ["In this pass", mark],
    box.style === "layers" ? ["Holds", box.note] : ["Result", box.type],
    ["Constants", box.constants],
    ["Sites", sites],
    ["Shard", isOp(box) && report.plan.tp > 1 ? report.shard_keys[box.shard].label : null],
    ["Stage", box.stage],
    ["Recomputed", box.recomputed ? "in the backward pass" : null],
    ["Collectives in the end", traffic.map((each) => `${each.phase} ${each.kind}, ${sizeOf(each)}`)],
    ["Module", box.module],
    ["IR", box.text],
  ]];
}

function drawGraphLegend(boxes, marks) {
  const shards = Object.entries(report.shard_keys).filter(([shard]) =>
    find("#colouring").value === "shard" && boxes.some((box) => box.shard === shard));
  const stages = [...new Set(boxes.map((box) => box.stage))].filter((stage) => stage !== null);
  find("#graph > .legend").replaceChildren(
    ...shards.map(([, key]) => legendKey(key.label, key.colour, "tint")),
    ...stages.sort((a, b) => a - b).map((stage) => legendKey(`stage ${stage}`, stageColour(stage), "stripe")),
    ...(boxes.some((box) => box.recomputed) ? [legendKey("recomputed", "var(--muted)", "dashed")] : []),
    ...[...new Set(marks)].map((mark) => legendKey(mark, `var(--${mark})`, "ring")));
}

const drawnPanes = () => graphView.panes.filter((pane) => pane.picture);

function scaleGraphs() {
  for (const pane of drawnPanes()) {
    const { canvas, picture, width, height } = pane;
    const fitting = Math.min(1, (canvas.offsetWidth - 18) / width);
    const whole = Math.min(fitting, (canvas.offsetHeight - 6) / height);
    const first = Math.max(LEAST_READABLE_SCALE, fitting);
    pane.scale = graphView.zoom === "fit" ? whole : first * (graphView.zoom ?? 1);
    pane.zoom = pane.scale / first;
    picture.setAttribute("width", width * pane.scale);
    picture.setAttribute("height", height * pane.scale);
  }
}

function zoomGraphs(factor) {
  const panes = drawnPanes();
  const centres = panes.map(({ canvas, scale }) => ({
    x: (canvas.scrollLeft + canvas.clientWidth / 2) / scale,
    y: (canvas.scrollTop + canvas.clientHeight / 2) / scale,
  }));
  const zoom = largest(panes.map((pane) => pane.zoom)) * factor;
  graphView.zoom = factor ? Math.min(4, Math.max(0.05, zoom)) : "fit";
  scaleGraphs();
  panes.forEach((pane, index) => scrollPane(pane, centres[index], 0.5));
}

function scrollPane({ canvas, scale }, { x, y }, down) {
  canvas.scrollTo(x * scale - canvas.clientWidth / 2, y * scale - canvas.clientHeight * down);
}

/** Marks what the search finds, and scrolls to that or else to the first change. */
function searchGraphs() {
  const words = searchWords();
  for (const pane of drawnPanes()) {
    const hits = pane.nodes.filter((node) => words.length && matches(words, boxTexts(node.box)));
    for (const node of hits) node.element.classList.add("hit");
    pane.picture.classList.toggle("searched", hits.length > 0);
    const marked = pane.nodes.filter((node) => find(".mark", node.element));
    const [target] = [hits, marked].find((nodes) => nodes.length)?.sort((a, b) => a.y - b.y) ?? [];
    scrollPane(pane, target ?? { x: pane.width / 2, y: 0 }, 0.2);
  }
}
