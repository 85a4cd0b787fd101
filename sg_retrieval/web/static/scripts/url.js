// Conversion between the page's URL and its view: {text, graph, like, filters, top, photo, grounding}.
// `graph` is the edited query. It takes precedence over `text`, which stays in the search box.
// `like` identifies an example photo, to which photos are compared as a whole.

export const PAGE_SIZE = 24;
export const FILTER_NAMES = ["min_probability", "subdirectory", "after", "before", "sort"];

/** Return the non-empty filters in `parameters`, a URLSearchParams or a FormData. */
export const readFilters = (parameters) =>
  Object.fromEntries(FILTER_NAMES.map((name) => [name, parameters.get(name)]).filter(([, value]) => value));

export function readView() {
  const parameters = new URLSearchParams(location.search);
  return {
    text: parameters.get("q")?.trim() ?? "",
    graph: parameters.has("graph") ? parseGraph(parameters.get("graph")) : null,
    like: parameters.get("like"),
    filters: readFilters(parameters),
    top: Number(parameters.get("top")) || PAGE_SIZE,
    photo: parameters.get("photo"),
    grounding: Number(parameters.get("grounding")) || 0,
  };
}

function parseGraph(json) {
  try {
    const graph = JSON.parse(json);
    if (Object.getPrototypeOf(graph) === Object.prototype) return graph;
  } catch {
    // Invalid JSON gets the same message as JSON that is not an object.
  }
  throw new Error("The graph in this link is not valid. Check that the whole link was copied.");
}

export function buildUrl({ text, graph, like, filters, top = PAGE_SIZE, photo, grounding }) {
  const parameters = {
    q: text,
    graph: graph && JSON.stringify(graph),
    like,
    ...filters,
    top: top !== PAGE_SIZE && top,
    photo,
    grounding: photo && grounding,
  };
  return `?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;
}

/** Return a string that is equal for two views of the same ranking. */
export const getSearchKey = ({ text, graph, like, filters }) => buildUrl({ text, graph, like, filters });
