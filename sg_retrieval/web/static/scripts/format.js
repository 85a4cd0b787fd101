// Text for numbers, probabilities and query objects.

export const MATCH_PROBABILITY = 0.5;

const PROBABILITY_TERMS = [
  [0.9, "very likely"],
  [0.7, "likely"],
  [MATCH_PROBABILITY, "fairly likely"],
  [0.3, "doubtful"],
  [0.1, "unlikely"],
  [0, "very unlikely"],
];

export const isMatch = (result) => result.probability >= MATCH_PROBABILITY;

export const describeProbability = (probability) =>
  PROBABILITY_TERMS.find(([minimum]) => probability >= minimum)[1];

/** Rounds down, so that the number never crosses a threshold that `probability` does not reach. */
export const formatPercent = (probability) =>
  probability < 0.01 ? "<1%" : `${Math.min(Math.floor(probability * 100 + 1e-6), 99)}%`;

export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;

export const formatDate = (isoDate) =>
  new Date(`${isoDate.slice(0, 10)}T00:00`).toLocaleDateString("en", { dateStyle: "medium" });

export function formatPosition({ position = [] }) {
  const preposition = { left: "on", right: "on", top: "at", bottom: "at" }[position[0]] ?? "in";
  return position.length ? `${preposition} the ${position.join(" ")}` : "";
}

/** Return an object's attributes, followed by its negated attributes in the form "not red". */
export const listAttributes = ({ attributes, negated_attributes = [] }) => [
  ...attributes,
  ...negated_attributes.map((attribute) => `not ${attribute}`),
];
