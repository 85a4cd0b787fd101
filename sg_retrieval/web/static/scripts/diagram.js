// The drawing of the query graph, and the captions under it.

import { createHtml, createSvg, getElement } from "./dom.js";
import { formatPosition, listAttributes } from "./format.js";
import { layOutGraph } from "./layout.js";
import { getColorStyle } from "./palette.js";

const NAME_FONT = "600 15px system-ui";
const DETAIL_FONT = "13px system-ui";
const LINE_HEIGHT = 17;
const MAX_LINE_WIDTH = 130;
const MARGIN = 2;
// A larger graph is shown as text, since its drawing would be unreadable.
const MAX_ELEMENT_COUNT = 80;

const textContext = new OffscreenCanvas(1, 1).getContext("2d");

/** Return {text, font, width} for each line of `text`, wrapped at spaces to MAX_LINE_WIDTH. */
function wrapText(text, font) {
  textContext.font = font;
  const lines = [];
  for (const word of text.split(" ").filter(Boolean)) {
    const extendedLine = `${lines.at(-1)} ${word}`;
    if (lines.length && textContext.measureText(extendedLine).width <= MAX_LINE_WIDTH)
      lines.splice(-1, 1, extendedLine);
    else lines.push(word);
  }
  return lines.map((line) => ({ text: line, font, width: textContext.measureText(line).width }));
}

const createVertex = (lines, horizontalPadding, verticalPadding) => ({
  lines,
  width: Math.max(...lines.map(({ width }) => width)) + 2 * horizontalPadding,
  height: lines.length * LINE_HEIGHT + 2 * verticalPadding,
});

function drawVertex({ x, y, width, height, lines }, attributes) {
  return createSvg(
    "g",
    attributes,
    createSvg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 8 }),
    lines.map(({ text, font }, index) =>
      createSvg("text", { x, y: y + (index - (lines.length - 1) / 2) * LINE_HEIGHT, style: { font } }, text),
    ),
  );
}

const drawEdge = ({ path, isReversed, kind }) =>
  createSvg("path", {
    class: kind === "object" ? "edge alternative" : isReversed ? "edge upward" : "edge downward",
    d: path,
  });

const createArrowhead = () =>
  createSvg(
    "marker",
    {
      id: "arrowhead",
      viewBox: "0 0 10 10",
      refX: 9,
      refY: 5,
      markerWidth: 4.5,
      markerHeight: 4.5,
      orient: "auto-start-reverse",
    },
    createSvg("path", { d: "M0,0 L10,5 L0,10 z" }),
  );

function drawGraph({ query, labels, counts, description }, maxWidth, onSelect) {
  const nodes = query.objects.map((sceneObject, index) => {
    const details = [listAttributes(sceneObject).join(", "), counts[index], formatPosition(sceneObject)];
    const nameLines = wrapText(sceneObject.absent ? `no ${labels[index]}` : labels[index], NAME_FONT);
    return createVertex([...nameLines, ...details.flatMap((text) => wrapText(text, DETAIL_FONT))], 12, 8);
  });
  const createEdge = (sourceIndex, text, targetIndex, kind, index) => {
    const label = createVertex(wrapText(text, DETAIL_FONT), 4, 2);
    return { source: nodes[sourceIndex], target: nodes[targetIndex], label, kind, index };
  };
  const edges = [
    ...query.relationships.map(({ subject, predicate, object }, index) =>
      createEdge(subject, predicate, object, "relationship", index),
    ),
    ...query.objects.flatMap(({ alternative_to }, index) =>
      alternative_to === undefined ? [] : createEdge(alternative_to, "or", index, "object", index),
    ),
  ];
  const size = layOutGraph(nodes, edges, maxWidth - 2 * MARGIN);
  const [width, height] = [size.width + 2 * MARGIN, size.height + 2 * MARGIN];
  return createSvg(
    "svg",
    { role: "img", "aria-label": description, viewBox: `${-width / 2} ${-MARGIN} ${width} ${height}`, width },
    createArrowhead(),
    edges.map(drawEdge),
    edges.map(({ label, kind, index }) =>
      drawVertex(label, { class: "predicate", on: { click: () => onSelect(kind, index) } }),
    ),
    nodes.map((node, index) =>
      drawVertex(node, {
        class: query.objects[index].absent ? "node absent" : "node",
        style: getColorStyle(index),
        on: { click: () => onSelect("object", index) },
      }),
    ),
  );
}

/** A click on a node or an edge calls `onSelect` with "object" or "relationship", and its index. */
export function renderDiagram(response, onSelect) {
  const { objects, relationships, caption, negated_captions = [] } = response.query;
  const container = getElement("diagram");
  container.hidden = !objects.length;
  if (objects.length + relationships.length > MAX_ELEMENT_COUNT)
    container.replaceChildren(response.description);
  else container.replaceChildren(objects.length ? drawGraph(response, container.clientWidth, onSelect) : "");

  const createCaption = (title, text) => createHtml("li", {}, `${title} `, createHtml("q", {}, text));
  getElement("captions").replaceChildren(
    ...(caption ? [createCaption("Looks like", caption)] : []),
    ...negated_captions.map((text) => createCaption("Does not look like", text)),
  );
}
