// The table that gives the probability of each part of the query in one photo.

import { createHtml } from "./dom.js";
import { describeProbability, formatPercent, formatPosition, listAttributes } from "./format.js";
import { getColorStyle } from "./palette.js";

/** Return the row of object `index`, followed by a row for each of its attributes if it has a box. */
function listObjectParts({ query, labels, counts }, grounding, index) {
  const sceneObject = query.objects[index];
  const attributes = listAttributes(sceneObject);
  const qualifiers = [
    ...(sceneObject.absent ? attributes : []),
    counts[index],
    formatPosition(sceneObject),
  ].filter(Boolean);
  const words = [
    "alternative_to" in sceneObject && "or",
    sceneObject.absent && "no",
    labels[index],
    qualifiers.length && `(${qualifiers.join(", ")})`,
  ];
  const createPart = (className, statement, probability) => ({
    className,
    statement,
    probability,
    objectIndices: [index],
  });
  return [
    createPart("object", words.filter(Boolean).join(" "), grounding.object_probabilities[index]),
    ...(grounding.boxes[index] ? attributes : []).map((attribute, attributeIndex) =>
      createPart("attribute", `is ${attribute}`, grounding.attribute_probabilities[index][attributeIndex]),
    ),
  ];
}

/** Return {className, statement, probability, objectIndices} for each row of the table. */
function listParts(response, grounding) {
  const { objects, relationships } = response.query;
  const getLabel = (index) => `${objects[index].absent ? "no " : ""}${response.labels[index]}`;
  // A relationship has no probability of its own if one of its objects was not found.
  const isResolved = (index) => objects[index].absent || grounding.boxes[index];
  const relationshipParts = relationships.map(({ subject, predicate, object }, index) => ({
    className: "relationship",
    statement: `${getLabel(subject)} ${predicate} ${getLabel(object)}`,
    probability: grounding.relationship_probabilities[index],
    objectIndices: [subject, object],
  }));
  return [
    ...objects.flatMap((_, index) => listObjectParts(response, grounding, index)),
    ...relationshipParts.filter(({ objectIndices }) => objectIndices.every(isResolved)),
  ];
}

/** Return the table's rows. `onHighlight` receives the object indices of the hovered or focused row. */
export function createBreakdownRows(response, grounding, onHighlight) {
  const clearHighlight = () => onHighlight([]);
  return listParts(response, grounding).map(({ statement, probability, objectIndices, className }) => {
    const setHighlight = () => onHighlight(objectIndices);
    const colorStyle = className === "relationship" ? {} : getColorStyle(objectIndices[0]);
    return createHtml(
      "tr",
      {
        tabindex: 0,
        class: className,
        style: { ...colorStyle, "--probability": probability },
        on: {
          pointerenter: setHighlight,
          focus: setHighlight,
          pointerleave: clearHighlight,
          blur: clearHighlight,
        },
      },
      createHtml("th", { scope: "row" }, statement),
      createHtml("td", { class: "term" }, describeProbability(probability)),
      createHtml("td", { class: "percent" }, formatPercent(probability)),
    );
  });
}
