// The client of the JSON API. Each request rejects with an ApiError whose message can be displayed.

const GROUNDING_COUNT = 4;
const EXAMPLE_SIDE = 240;

class ApiError extends Error {
  /** `status` is the HTTP status, or 0 if no complete response arrived. */
  constructor(message, status) {
    super(message);
    this.status = status;
    this.isRetryable = status === 0 || status >= 500;
  }
}

function throwConnectionError() {
  throw new ApiError("The server cannot be reached. Check that sg-retrieval serve is running.", 0);
}

export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(throwConnectionError);
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new ApiError(
    detail ?? `The server returned ${response.status} ${response.statusText}.`,
    response.status,
  );
}

async function fetchJson(path, body, signal) {
  const postOptions = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await sendRequest(`api/${path}`, { ...postOptions, signal });
  return response.json().catch(throwConnectionError);
}

export const fetchSummary = () => fetchJson("index");

export const fetchResults = ({ text, graph, like, filters, top }, signal) =>
  fetchJson("search", { query: graph ?? text, like, top, ...filters }, signal);

/** Return {query, like} for the indexed photo `key`, or for the object in its `box`. */
export const fetchExample = (key, box, signal) => fetchJson(`photos/${key}/example`, { box }, signal);

/** Return {query, like} for the photo in `file`. */
export async function uploadExample(file, maxBytes, signal) {
  if (file.size > maxBytes) {
    throw new ApiError(`${file.name} is larger than ${maxBytes / 1e6} MB. Use a smaller copy of it.`, 413);
  }
  // Sending a dropped directory fails in the same way as a lost connection.
  await file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => {
      throw new ApiError(`${file.name} cannot be read. Choose one photo file.`, 400);
    });
  const url = `api/examples?${new URLSearchParams({ name: file.name })}`;
  const response = await sendRequest(url, { method: "POST", body: file, signal });
  return response.json().catch(throwConnectionError);
}

export const getExampleUrl = (like) =>
  like.startsWith("upload-")
    ? `api/examples/${encodeURIComponent(like)}`
    : getThumbnailUrl(encodeURIComponent(like), EXAMPLE_SIDE);

export const fetchGroundings = (key, query, signal) =>
  fetchJson(`photos/${key}/groundings`, { query, count: GROUNDING_COUNT }, signal);

export const getThumbnailUrl = (key, side) => `api/photos/${key}?side=${side}`;

export const getOriginalUrl = (key) => `api/photos/${key}/original`;
