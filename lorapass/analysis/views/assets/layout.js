// A layered drawing of an acyclic graph, from the top down.

const GAP = { across: 14, lane: 9, down: 20, margin: 16, snap: 60 };

/**
 * `nodes` have `width`, `height` and `sources` (other nodes), and come after their sources.
 * Gives each its centre `x` and `y`, and returns the size and each edge's path.
 */
function layOut(nodes) {
  assignRanks(nodes);
  const rows = rowsWithLanes(nodes);
  orderRows(rows);
  placeAcross(rows);
  const cells = rows.flat();
  const left = -largest(cells.map((cell) => cell.width / 2 - cell.x), -Infinity) - GAP.margin;
  let top = GAP.margin;
  for (const row of rows) {
    const height = largest(row.map((cell) => cell.height));
    for (const cell of row) {
      Object.assign(cell, { x: cell.x - left, y: top + height / 2, height: cell.height || height });
    }
    const slant = largest(row.flatMap((a) => a.below.map((b) => Math.abs(a.x + left - b.x))));
    top += height + GAP.down + Math.min(slant / 14, 22);
  }
  return {
    width: largest(cells.map((cell) => cell.x + cell.width / 2)) + GAP.margin,
    height: top,
    edges: cells.flatMap((from) => from.below.map((to) => ({ from, to, path: edgePath(from, to) }))),
  };
}

/** The longest chain and what it feeds go as high as they can; side inputs as low as they can. */
function assignRanks(nodes) {
  for (const node of nodes) {
    node.rank = largest(node.sources.map((source) => source.rank + 1));
    node.users = [];
    for (const source of node.sources) source.users.push(node);
  }
  let root = nodes.reduce((a, b) => (b.rank > a.rank ? b : a));
  while (root.rank) root = root.sources.find((source) => source.rank === root.rank - 1);
  const stream = new Set([root]);
  for (const node of nodes) if (node.sources.some((s) => stream.has(s))) stream.add(node);
  for (const node of [...nodes].reverse()) {
    if (!stream.has(node) && node.users.length) {
      node.rank = Math.min(...node.users.map((user) => user.rank)) - 1;
    }
  }
}

/** A value that skips rows gets an empty cell in each, which all its readers share. */
function rowsWithLanes(nodes) {
  const rows = Array.from({ length: largest(nodes.map((node) => node.rank)) + 1 }, () => []);
  const add = (cell) => (rows[cell.rank].push(Object.assign(cell, { above: [], below: [] })), cell);
  const join = (from, to) => (from.below.push(to), to.above.push(from));
  nodes.forEach(add);
  for (const node of nodes) {
    let end = node;
    for (const user of [...node.users].sort((a, b) => a.rank - b.rank)) {
      while (end.rank < user.rank - 1) {
        const lane = add({ rank: end.rank + 1, width: 0, height: 0, carries: node });
        join(end, lane);
        end = lane;
      }
      join(end, user);
    }
  }
  return rows;
}

/** Sorts each row by where its neighbours stand, and keeps the order with the fewest crossings. */
function orderRows(rows) {
  const number = (row) => row.forEach((cell, index) => (cell.x = index - (row.length - 1) / 2));
  rows.forEach(number);
  let best = { crossings: Infinity };
  for (let sweep = 0; sweep < 16 && best.crossings; sweep++) {
    const side = sweep % 2 ? "below" : "above";
    for (const row of sweep % 2 ? [...rows].reverse() : rows) {
      for (const cell of row) {
        cell.pull = cell[side].length ? sum(cell[side].map((n) => n.x)) / cell[side].length : cell.x;
      }
      number(row.sort((a, b) => a.pull - b.pull));
    }
    const crossings = sum(rows.map(crossingsBelow));
    if (crossings < best.crossings) best = { crossings, rows: rows.map((row) => [...row]) };
  }
  best.rows.forEach((row, rank) => number((rows[rank] = row)));
}

function crossingsBelow(row) {
  const ends = row.flatMap((cell) => cell.below.map((to) => to.x).sort((a, b) => a - b));
  return sum(ends.map((x, index) => ends.slice(0, index).filter((other) => other > x).length));
}

/** Each cell moves towards its neighbours. Near ones pull hardest, and at last it lines up with one. */
function placeAcross(rows) {
  const rounds = 80;
  const isLeaf = (cell) => cell.above.length + cell.below.length === 1;
  for (let round = 0; round < rounds; round++) {
    const softness = 200 * (1 - round / rounds) ** 2 + 0.5;
    for (const row of round % 2 ? [...rows].reverse() : rows) {
      placeRow(row, (cell) => {
        // A weak pull to the middle keeps a long graph from drifting sideways.
        let weight = cell.carries ? 1e-6 : 0.004 * (1 - round / rounds);
        let moment = 0;
        for (const other of [...cell.above, ...cell.below]) {
          const strength = cell.carries && other.carries ? 4 : isLeaf(cell) || isLeaf(other) ? 0.3 : 1;
          const pull = strength / (Math.abs(other.x - cell.x) + softness);
          weight += pull;
          moment += pull * other.x;
        }
        return { weight, x: moment / weight };
      });
    }
  }
  for (const row of rows) {
    placeRow(row, (cell) => {
      const [nearest] = cell.above.filter((other) => !isLeaf(other) || cell.above.length === 1)
        .sort((a, b) => Math.abs(a.x - cell.x) - Math.abs(b.x - cell.x));
      const snaps = nearest && Math.abs(nearest.x - cell.x) < GAP.snap;
      return snaps ? { weight: cell.carries ? 10 : 1000, x: nearest.x } : { weight: 1, x: cell.x };
    });
  }
}

/** The nearest places to those wished for that keep order and distance: pool adjacent violators. */
function placeRow(row, wishOf) {
  const pools = [];
  let offset = 0;
  row.forEach((cell, index) => {
    const previous = row[index - 1];
    if (previous) {
      const gap = previous.carries && cell.carries ? GAP.lane : GAP.across;
      offset += (previous.width + cell.width) / 2 + gap;
    }
    const wish = wishOf(cell);
    const pool = { x: wish.x - offset, weight: wish.weight, cells: [[cell, offset]] };
    while (pools.length && pools.at(-1).x > pool.x) {
      const other = pools.pop();
      pool.x = (pool.x * pool.weight + other.x * other.weight) / (pool.weight + other.weight);
      pool.weight += other.weight;
      pool.cells.push(...other.cells);
    }
    pools.push(pool);
  });
  for (const pool of pools) for (const [cell, shift] of pool.cells) cell.x = pool.x + shift;
}

function edgePath(from, to) {
  const near = (cell, other) => {
    const reach = cell.width / 3;
    return cell.x + Math.max(-reach, Math.min(reach, (other.x - cell.x) / 3));
  };
  const [x0, y0] = [near(from, to), from.y + from.height / 2];
  const [x1, y1] = [near(to, from), to.y - to.height / 2];
  const middle = (y0 + y1) / 2;
  const onwards = to.carries ? `v${to.height}` : "m-3 -5l3 5l3 -5";
  return `M${x0} ${y0}C${x0} ${middle} ${x1} ${middle - 3} ${x1} ${y1 - 3}v3${onwards}`;
}
