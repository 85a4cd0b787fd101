// Placement of box labels in a photo. A rectangle is {x, y, width, height}, with x and y at its top left.

import { clampValue } from "./dom.js";

// A label that covers more than this fraction of any box hides the object in it.
const MAX_COVERED_FRACTION = 0.25;
// The cost of each step down the list of candidates, in the same unit: the covered fraction of a box.
const RANK_COST = 0.012;

const computeOverlap = (a, b) =>
  Math.max(0, Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x)) *
  Math.max(0, Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y));

const computeArea = ({ width, height }) => Math.max(width * height, 1);

/** Return rectangles for a label, inside `frame`, in order of preference: those that touch `box` come first. */
function listCandidates(box, { width, height }, frame) {
  const [right, bottom] = [box.x + box.width, box.y + box.height];
  const alignHorizontally = (y) => [box.x, right - width].map((x) => [x, y]);
  const corners = [
    ...[box.y - height, box.y, bottom, bottom - height].flatMap(alignHorizontally),
    ...[box.y, bottom - height].flatMap((y) => [right, box.x - width].map((x) => [x, y])),
    ...[box.y + height, box.y - 2 * height, bottom + height, box.y + 2 * height].flatMap(alignHorizontally),
  ];
  return corners.map(([x, y]) => ({
    x: clampValue(x, 0, frame.width - width),
    y: clampValue(y, 0, frame.height - height),
    width,
    height,
  }));
}

/**
 * Return a rectangle for each of `labelSizes`, or null if every candidate overlaps a label or hides a box.
 * `boxes[i]` is the box of label i. The smallest boxes have the fewest candidates, so they are placed first.
 */
export function placeLabels(boxes, labelSizes, frame) {
  const placements = boxes.map(() => null);
  const indices = [...boxes.keys()].sort((a, b) => computeArea(boxes[a]) - computeArea(boxes[b]));
  for (const index of indices) {
    let bestCost = Infinity;
    const placedLabels = placements.filter(Boolean);
    for (const [rank, candidate] of listCandidates(boxes[index], labelSizes[index], frame).entries()) {
      const coveredFraction = Math.max(
        ...boxes.map((box) => computeOverlap(candidate, box) / computeArea(box)),
      );
      const cost = coveredFraction + rank * RANK_COST;
      if (cost >= bestCost || coveredFraction > MAX_COVERED_FRACTION) continue;
      if (placedLabels.some((label) => computeOverlap(candidate, label) > 0)) continue;
      [bestCost, placements[index]] = [cost, candidate];
    }
  }
  return placements;
}
