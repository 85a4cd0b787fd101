// Layered (Sugiyama) layout of a graph, within a maximum width.
//
// Nodes and edge labels are both vertices, {width, height}, and receive a center {x, y}. An edge that
// crosses a layer gets a dummy vertex in it and bends only between layers, so it never passes under a vertex.

import { clampValue } from "./dom.js";

const LAYER_GAP = 20;
// The gap grows by this fraction of the widest edge in it, so that nearly horizontal edges do not merge.
const GAP_PER_EDGE_WIDTH = 0.25;
const VERTEX_GAP = 12;
const COMPONENT_GAP = 14;
const PORT_GAP = 16;
const SWEEP_COUNT = 9;

const computeSum = (values) => values.reduce((sum, value) => sum + value, 0);
const computeMean = (values) => computeSum(values) / values.length;
const computeWidth = (vertices, gap = VERTEX_GAP) =>
  computeSum(vertices.map(({ width }) => width + gap)) - gap;

/** Return the nodes in reverse postorder. Every edge points forward in it, except those that close a cycle. */
function sortTopologically(nodes, edges) {
  const [visited, order] = [new Set(), []];
  const visitNode = (node) => {
    if (visited.has(node)) return;
    visited.add(node);
    for (const edge of edges) if (edge.source === node) visitNode(edge.target);
    order.unshift(node);
  };
  nodes.forEach(visitNode);
  return order;
}

function findComponents(nodes, edges) {
  const visited = new Set();
  const collectNodes = (node) => {
    if (visited.has(node)) return [];
    visited.add(node);
    const neighbors = edges.flatMap(({ source, target }) =>
      source === node ? [target] : target === node ? [source] : [],
    );
    return [node, ...neighbors.flatMap(collectNodes)];
  };
  return nodes.map(collectNodes).filter((component) => component.length);
}

/**
 * Assign `vertices` to layers of at most `maxWidth`, each vertex below its predecessors.
 * An arc is {chain, end}. Its `chain` starts with its upper vertex, and receives its dummies and `end`.
 */
function assignLayers(vertices, arcs, maxWidth) {
  const [layers, pending] = [[], new Set(vertices)];
  while (pending.size) {
    const openArcs = arcs.filter(({ chain, end }) => !pending.has(chain[0]) && pending.has(end));
    const isReady = (vertex) => arcs.every(({ chain, end }) => end !== vertex || !pending.has(chain[0]));
    const layer = [];
    for (const vertex of [...pending].filter(isReady)) {
      const members = [...layer, vertex];
      const dummyCount = openArcs.filter(({ end }) => !members.includes(end)).length;
      if (!layer.length || computeWidth(members) + dummyCount * VERTEX_GAP <= maxWidth) layer.push(vertex);
    }
    for (const vertex of layer) pending.delete(vertex);
    for (const { chain, end } of openArcs) {
      if (pending.has(end)) layer.push({ width: 0, height: 0 });
      chain.push(pending.has(end) ? layer.at(-1) : end);
    }
    layers.push(layer);
  }
  return layers;
}

/** Sort `layer` by `targetX`, and move each vertex as near to its target as the others and `maxWidth` allow. */
function positionLayer(layer, maxWidth) {
  layer.sort((a, b) => a.targetX - b.targetX);
  // Pool adjacent violators: vertices that would overlap merge into a block, centered on their mean target.
  const blocks = [];
  for (const vertex of layer) {
    let members = [vertex];
    for (;;) {
      const width = computeWidth(members);
      const idealLeft = computeMean(members.map(({ targetX }) => targetX)) - width / 2;
      const left = clampValue(idealLeft, -maxWidth / 2, maxWidth / 2 - width);
      if (!blocks.length || blocks.at(-1).right + VERTEX_GAP <= left) {
        blocks.push({ members, left, right: left + width });
        break;
      }
      members = [...blocks.pop().members, ...members];
    }
  }
  for (let { members, left } of blocks) {
    for (const vertex of members) {
      vertex.x = left + vertex.width / 2;
      left += vertex.width + VERTEX_GAP;
    }
  }
}

/** Set each vertex's x by the barycenter heuristic, in alternating downward and upward sweeps. */
function assignHorizontalPositions(layers, maxWidth) {
  for (let sweep = 0; sweep < SWEEP_COUNT; sweep++) {
    const isDownward = sweep % 2 === 0;
    for (const layer of isDownward ? layers : layers.toReversed()) {
      for (const vertex of layer) {
        const neighbors = isDownward ? vertex.above : vertex.below;
        vertex.targetX = neighbors.length ? computeMean(neighbors.map(({ x }) => x)) : (vertex.x ?? 0);
      }
      positionLayer(layer, maxWidth);
    }
  }
}

/** Lay out one connected component, and return its vertices and bounds. Each edge receives its `chain`. */
function layOutComponent(nodes, edges, maxWidth) {
  const order = sortTopologically(nodes, edges);
  const arcPairs = edges.map((edge) => {
    edge.isReversed = order.indexOf(edge.source) > order.indexOf(edge.target);
    const [upper, lower] = edge.isReversed ? [edge.target, edge.source] : [edge.source, edge.target];
    return [
      { chain: [upper], end: edge.label },
      { chain: [edge.label], end: lower },
    ];
  });
  const layers = assignLayers([...nodes, ...edges.map(({ label }) => label)], arcPairs.flat(), maxWidth);
  const vertices = layers.flat();
  for (const vertex of vertices) Object.assign(vertex, { above: [], below: [] });
  arcPairs.forEach(([upperArc, lowerArc], index) => {
    const chain = (edges[index].chain = [...upperArc.chain, ...lowerArc.chain.slice(1)]);
    chain.slice(1).forEach((vertex, previousIndex) => {
      vertex.above.push(chain[previousIndex]);
      chain[previousIndex].below.push(vertex);
    });
  });
  assignHorizontalPositions(layers, maxWidth);
  let top = 0;
  for (const layer of layers) {
    const layerHeight = Math.max(...layer.map(({ height }) => height));
    for (const vertex of layer) Object.assign(vertex, { y: top + layerHeight / 2, layerHeight });
    const edgeWidths = layer.flatMap((upper) =>
      upper.below.map((lower) =>
        Math.abs(getPortX(upper, upper.below, lower) - getPortX(lower, lower.above, upper)),
      ),
    );
    top += layerHeight + LAYER_GAP + GAP_PER_EDGE_WIDTH * Math.max(0, ...edgeWidths);
  }
  const left = Math.min(...vertices.map(({ x, width }) => x - width / 2));
  const right = Math.max(...vertices.map(({ x, width }) => x + width / 2));
  return { vertices, left, width: right - left, height: top - LAYER_GAP };
}

/** Move `components` into rows that are centered on x = 0, and return the total size. */
function packComponents(components, maxWidth) {
  const rows = [];
  for (const component of components) {
    if (rows.length && computeWidth([...rows.at(-1), component], COMPONENT_GAP) <= maxWidth)
      rows.at(-1).push(component);
    else rows.push([component]);
  }
  let top = 0;
  for (const row of rows) {
    let left = -computeWidth(row, COMPONENT_GAP) / 2;
    for (const component of row) {
      for (const vertex of component.vertices) {
        vertex.x += left - component.left;
        vertex.y += top;
      }
      left += component.width + COMPONENT_GAP;
    }
    top += Math.max(...row.map(({ height }) => height)) + COMPONENT_GAP;
  }
  return {
    width: Math.max(...rows.map((row) => computeWidth(row, COMPONENT_GAP))),
    height: top - COMPONENT_GAP,
  };
}

/** Return the x at which the edge to `neighbor`, one of `neighbors`, meets `vertex`. No two edges share it. */
function getPortX(vertex, neighbors, neighbor) {
  if (!vertex.isNode) return vertex.x;
  const ports = neighbors.map(({ x }) => ({ width: PORT_GAP - VERTEX_GAP, targetX: x - vertex.x }));
  const port = ports[neighbors.indexOf(neighbor)];
  positionLayer(ports, vertex.width - 2 * PORT_GAP);
  return vertex.x + port.x;
}

/** Return SVG path data from top to bottom: vertical within each layer, and a cubic curve between layers. */
function buildPath(chain) {
  const commands = chain.slice(1).map((lower, index) => {
    const upper = chain[index];
    const [upperX, lowerX] = [getPortX(upper, upper.below, lower), getPortX(lower, lower.above, upper)];
    const [upperY, lowerY] = [upper.y + upper.layerHeight / 2, lower.y - lower.layerHeight / 2];
    // The curve ends early, which leaves a straight segment for an arrowhead.
    const [startY, endY] = [upperY + (index === 0 ? 4 : 0), lowerY - (index === chain.length - 2 ? 4 : 0)];
    const middleY = (startY + endY) / 2;
    return (
      `M${upperX},${upper.y + upper.height / 2} V${startY} ` +
      `C${upperX},${middleY} ${lowerX},${middleY} ${lowerX},${endY} V${lower.y - lower.height / 2}`
    );
  });
  return commands.join(" ");
}

/**
 * Set {x, y} on `nodes` and on each edge's `label`, and return the {width, height} of the drawing.
 * An edge is {source, target, label}. It receives `path`, and `isReversed` if that starts at its target.
 */
export function layOutGraph(nodes, edges, maxWidth) {
  for (const node of nodes) {
    const degree = edges.filter(({ source, target }) => source === node || target === node).length;
    Object.assign(node, { isNode: true, width: Math.max(node.width, (degree + 1.5) * PORT_GAP) });
  }
  const components = findComponents(nodes, edges).map((members) =>
    layOutComponent(
      nodes.filter((node) => members.includes(node)),
      edges.filter(({ source }) => members.includes(source)),
      maxWidth,
    ),
  );
  const size = packComponents(components, maxWidth);
  for (const edge of edges) edge.path = buildPath(edge.chain);
  return size;
}
