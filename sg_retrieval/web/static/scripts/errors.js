// The error banner with its Retry button, and the form that asks for the token.

import { getElement } from "./dom.js";

const banner = getElement("error");
const retryCallbacks = new Set();

/** Display `error`. If it is retryable, the Retry button calls `retry` and the callbacks of earlier errors. */
export function showError(error, retry) {
  if (error.status === 401) return showLoginForm();
  if (error.isRetryable) retryCallbacks.add(retry);
  getElement("error-message").textContent = error.message;
  getElement("retry").hidden = !error.isRetryable;
  banner.hidden = false;
  moveErrorBanner();
}

export function clearError() {
  retryCallbacks.clear();
  banner.hidden = true;
}

/** Keep the banner inside the modal dialog while that is open, since everything outside it is inert. */
export function moveErrorBanner() {
  const parent = document.querySelector("dialog[open]") ?? document.body;
  if (banner.parentElement !== parent) parent.append(banner);
}

function showLoginForm() {
  getElement("detail").close();
  document.body.classList.add("unauthenticated");
  getElement("wrong-token").hidden = !new URLSearchParams(location.search).has("token");
  getElement("token").focus();
}

getElement("dismiss-error").addEventListener("click", clearError);

getElement("retry").addEventListener("click", () => {
  const callbacks = [...retryCallbacks];
  clearError();
  for (const retry of callbacks) retry();
});

getElement("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const input = getElement("token").value.trim();
  const url = new URL(location);
  url.searchParams.set("token", URL.parse(input)?.searchParams.get("token") ?? input);
  location.replace(url);
});
