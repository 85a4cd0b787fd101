// The page's controller. Each action updates the URL, and the page renders the view that the URL encodes.

import { fetchExample, fetchResults, fetchSummary, uploadExample } from "./api.js";
import { DetailDialog } from "./detail.js";
import { renderDiagram } from "./diagram.js";
import { createHtml, getElement, selectInput } from "./dom.js";
import { GraphEditor } from "./editor.js";
import { clearError, showError } from "./errors.js";
import { initializeExample, renderExample } from "./example.js";
import { initializeFilters, renderFilters } from "./filters.js";
import { formatCount, isMatch, MATCH_PROBABILITY } from "./format.js";
import { focusTile, renderGrid } from "./grid.js";
import { setPalette } from "./palette.js";
import { buildUrl, getSearchKey, PAGE_SIZE, readView } from "./url.js";

const PANEL_IDS = ["editor", "filters"];

function setPanelExpanded(id, isExpanded) {
  getElement(id).hidden = !isExpanded;
  getElement(`toggle-${id}`).ariaExpanded = isExpanded;
}

/** Return the heading of the results, and a sentence that explains it if nothing matches. */
function describeResults({ results, photos, isTruncated }, filters) {
  const matchCount = results.filter(isMatch).length;
  const scope = formatCount(photos, "photo");
  const isFiltered = Object.keys(filters).some((name) => name !== "sort");
  if (!photos) return ["The index has no photos", "Add some with sg-retrieval index."];
  if (!matchCount) {
    const advice = isFiltered ? "Try fewer filters or other words." : "Try fewer or other words.";
    return [
      "No photo fits",
      `None of the ${isFiltered ? "filtered photos" : scope} is likely to show this. ${advice}`,
    ];
  }
  const prefix = isTruncated && matchCount === results.length ? "At least " : "";
  return [`${prefix}${formatCount(matchCount, "match", "matches")} in ${scope}`, ""];
}

class SearchPage {
  #summary;
  #editor;
  #detail;
  #view = { text: "", graph: null, filters: {} };
  // The displayed response and the view that requested it. They lag behind `#view` during a request.
  #response = null;
  #responseView = null;
  #abortController = new AbortController();
  #pendingSearch = Promise.resolve();
  #pendingTraversal = null;

  constructor(summary) {
    this.#summary = summary;
    setPalette(summary.palette);
    getElement("photo-count").textContent = formatCount(summary.photos, "photo");
    this.#editor = new GraphEditor(summary.predicates, (graph) =>
      this.#pushSearch({ graph }, { keepEditor: true }),
    );
    this.#detail = new DetailDialog({
      onStep: (step) => this.#stepPhoto(step),
      onSelectGrounding: (grounding) => this.#replaceView({ grounding }),
      onClose: (key) => this.#handleDetailClose(key),
      onSearchLike: (key, box) => this.#searchByExample((signal) => fetchExample(key, box, signal)),
    });
    initializeExample({
      onFile: (file) =>
        this.#searchByExample((signal) => uploadExample(file, summary.max_upload_bytes, signal)),
      onRemove: () => this.#pushSearch({ like: null }),
    });
    initializeFilters(summary.subdirectories, (filters) =>
      this.#pushSearch({ filters }, { keepEditor: this.#isLoaded(this.#view) }),
    );

    getElement("search").addEventListener("submit", (event) => {
      event.preventDefault();
      const text = getElement("text").value.trim();
      if (text) this.#pushSearch({ text, graph: null, like: null });
      else getElement("text").focus();
    });
    getElement("reset-graph").addEventListener("click", () => this.#pushSearch({ graph: null }));
    getElement("more").addEventListener("click", () => this.#showMoreResults());
    getElement("skip").addEventListener("click", () => focusTile(this.#response.results[0]?.key));
    for (const id of PANEL_IDS) {
      getElement(`toggle-${id}`).addEventListener("click", () => setPanelExpanded(id, getElement(id).hidden));
      setPanelExpanded(id, history.state?.expandedPanels?.includes(id) ?? false);
    }
    // The browser would restore the position before the results have arrived.
    history.scrollRestoration = "manual";
    for (const type of ["scrollend", "beforeunload"]) addEventListener(type, () => this.#saveViewport());
    addEventListener("popstate", () => this.renderUrl());
    matchMedia("(width > 800px)").addEventListener("change", () => this.#response && this.#renderDiagram());
  }

  /** Render the current history entry. */
  renderUrl() {
    this.#pendingTraversal?.resolve();
    this.#pendingTraversal = null;
    this.#editor.discardUncommittedText();
    let view;
    try {
      view = readView();
    } catch (error) {
      this.#abortController.abort();
      this.#renderResponse(null, this.#view);
      return showError(error);
    }
    if (this.#isLoaded(view) && this.#isLoaded(this.#view)) {
      // Only the open photo differs. Keep the results that were loaded while it was open.
      this.#replaceView({ ...view, top: this.#responseView.top });
      return this.#renderDetail();
    }
    getElement("text").value = view.text;
    this.#pendingSearch = this.#loadView(view, { scrollTop: history.state?.scrollTop ?? 0 });
  }

  #isLoaded(view) {
    return Boolean(this.#response) && getSearchKey(view) === getSearchKey(this.#responseView);
  }

  #saveViewport() {
    if (!this.#isLoaded(this.#view) || this.#pendingTraversal) return;
    const expandedPanels = PANEL_IDS.filter((id) => !getElement(id).hidden);
    history.replaceState({ ...history.state, scrollTop: scrollY, expandedPanels }, "");
  }

  #replaceView(changes) {
    this.#view = { ...this.#view, ...changes };
    history.replaceState(history.state, "", buildUrl(this.#view));
  }

  #pushSearch(changes, options) {
    const view = { ...this.#view, top: PAGE_SIZE, photo: null, grounding: 0, ...changes };
    this.#saveViewport();
    if (getSearchKey(view) === getSearchKey(this.#view)) history.replaceState(null, "", buildUrl(view));
    else history.pushState(null, "", buildUrl(view));
    this.#pendingSearch = this.#loadView(view, options);
  }

  /** Search for the graph that `requestExample` resolves to. It receives an AbortSignal. */
  async #searchByExample(requestExample) {
    this.#abortController.abort();
    const { signal } = (this.#abortController = new AbortController());
    clearError();
    document.body.ariaBusy = true;
    try {
      const { query, like } = await requestExample(signal);
      // Closing the dialog leaves its history entry, so that Back leads to the previous results.
      if (getElement("detail").open) {
        this.#handleDetailClose(this.#view.photo);
        getElement("detail").close();
      }
      await this.#pendingTraversal?.promise;
      if (signal.aborted) return;
      getElement("text").value = "";
      this.#pushSearch({ text: "", graph: query, like });
    } catch (error) {
      if (signal.aborted) return;
      document.body.ariaBusy = false;
      showError(error, () => this.#searchByExample(requestExample));
    }
  }

  /** Return the response for `view`, with its matches first. Return null if the request fails or is superseded. */
  async #requestResults(view, onError, displayedResults = []) {
    this.#abortController.abort();
    const { signal } = (this.#abortController = new AbortController());
    if (!view.text && !view.graph) return null;
    document.body.ariaBusy = true;
    // The server sorts only the photos that it returns, so the newest matches require all of them at once.
    const allMatches = {
      top: this.#summary.max_results,
      filters: { min_probability: MATCH_PROBABILITY, ...view.filters },
    };
    const request = view.filters.sort === "date" ? { ...view, ...allMatches } : view;
    try {
      const response = await fetchResults(request, signal);
      const resultCount = response.results.length;
      response.isTruncated = resultCount === request.top && resultCount < response.photos;
      response.canLoadMore = response.isTruncated && resultCount < this.#summary.max_results;
      // More candidates or newly indexed photos change the ranking. Displayed photos keep their order.
      const displayedKeys = new Set(displayedResults.map(({ key }) => key));
      const newResults = response.results.filter(({ key }) => !displayedKeys.has(key));
      response.results = [...displayedResults, ...newResults].sort((a, b) => isMatch(b) - isMatch(a));
      return signal.aborted ? null : response;
    } catch (error) {
      if (!signal.aborted) onError(error);
      return null;
    } finally {
      if (!signal.aborted) document.body.ariaBusy = false;
    }
  }

  async #loadView(view, options = {}) {
    const { keepEditor = false, scrollTop = 0 } = options;
    this.#view = view;
    clearError();
    renderFilters(view.filters);
    const isEmpty = !view.text && !view.graph;
    getElement("welcome").hidden = !isEmpty;
    if (isEmpty) {
      this.#renderResponse(null, view);
      getElement("text").focus();
    }
    const response = await this.#requestResults(view, (error) => {
      // The previous results stay if the request can be retried, or if the edit can be corrected.
      if (error.isRetryable || keepEditor) getElement("workspace").classList.add("stale");
      else this.#renderResponse(null, view);
      showError(error, () => (this.#pendingSearch = this.#loadView(this.#view, options)));
    });
    if (!response) return;
    if (!keepEditor) this.#editor.loadGraph(response.query);
    this.#renderResponse(response, view);
    // On a narrow screen the editor and the filters are above the results, and must not move.
    if (!keepEditor || getElement("results").getBoundingClientRect().top < 0) scrollTo(0, scrollTop);
  }

  /** Request one more page. Return whether it arrived. The Retry button calls `retry`. */
  async #loadNextPage(retry) {
    if (!this.#isLoaded(this.#view)) return false;
    const view = {
      ...this.#view,
      top: Math.min(this.#responseView.top + PAGE_SIZE, this.#summary.max_results),
    };
    const response = await this.#requestResults(
      view,
      (error) => showError(error, retry),
      this.#response.results,
    );
    if (!response) return false;
    this.#replaceView({ top: view.top });
    this.#renderResponse(response, view, { reuseTiles: true });
    return true;
  }

  async #showMoreResults() {
    const previousKeys = new Set(this.#response.results.map(({ key }) => key));
    if (!(await this.#loadNextPage(() => this.#showMoreResults()))) return;
    // A new match is listed before the other photos, so the first new photo need not be at the end.
    focusTile(this.#response.results.find(({ key }) => !previousKeys.has(key))?.key);
  }

  #renderResponse(response, view, { reuseTiles = false } = {}) {
    [this.#response, this.#responseView] = [response, view];
    document.body.ariaBusy = false;
    getElement("workspace").hidden = !response;
    getElement("workspace").classList.remove("stale");
    const title = response && (view.graph ? response.description : view.text);
    document.title = title ? `${title} · sg-retrieval` : "sg-retrieval";
    if (response) {
      const [heading, explanation] = describeResults(response, view.filters);
      getElement("status").textContent = heading;
      getElement("explanation").textContent = explanation;
      getElement("photo-count").textContent = formatCount(response.photos, "photo");
      getElement("notes").replaceChildren(...response.notes.map((note) => createHtml("li", {}, note)));
      getElement("graph-heading").textContent = view.graph && view.text ? "Edited search" : "Understood as";
      getElement("reset-graph").hidden = !(view.graph && view.text);
      getElement("more").hidden = !this.#response.canLoadMore;
      renderExample(view.like);
      this.#renderDiagram();
      renderGrid(
        response,
        (photo) => buildUrl({ ...view, photo, grounding: 0 }),
        (key) => this.#openPhoto(key),
        reuseTiles,
      );
    }
    this.#renderDetail();
  }

  #renderDiagram() {
    renderDiagram(this.#response, async (kind, index) => {
      await this.#pendingSearch;
      // The diagram's indices refer to the server's graph, in which duplicate relationships are merged.
      this.#editor.loadGraph(this.#response.query);
      setPanelExpanded("editor", true);
      this.#editor.focusRow(kind, index);
    });
  }

  #renderDetail() {
    this.#detail.renderView(this.#response, this.#view);
  }

  async #openPhoto(photo) {
    await this.#pendingTraversal?.promise;
    this.#saveViewport();
    if (!this.#view.photo) history.pushState({ ...history.state, isPhotoEntry: true }, "");
    this.#replaceView({ photo, grounding: 0 });
    this.#renderDetail();
  }

  async #stepPhoto(step) {
    const { photo } = this.#view;
    const findAdjacent = () =>
      this.#response.results[this.#response.results.findIndex(({ key }) => key === photo) + step];
    if (step > 0 && !findAdjacent() && this.#response.canLoadMore) {
      const isLoaded = await this.#loadNextPage(() => this.#view.photo && this.#stepPhoto(step));
      if (!isLoaded || this.#view.photo !== photo) return;
    }
    const adjacent = findAdjacent();
    if (!adjacent) return;
    this.#replaceView({ photo: adjacent.key, grounding: 0 });
    this.#renderDetail();
  }

  #handleDetailClose(key) {
    if (this.#view.photo && history.state?.isPhotoEntry) {
      // Leave the entry that opening the photo added, so that Back leads to the previous search.
      if (!this.#pendingTraversal) history.back();
      this.#pendingTraversal ??= Promise.withResolvers();
    } else if (this.#view.photo) {
      this.#replaceView({ photo: null });
    }
    focusTile(key);
  }
}

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, dialog *")) return;
  event.preventDefault();
  selectInput(getElement("text"));
});

function startPage() {
  fetchSummary().then(
    (summary) => new SearchPage(summary).renderUrl(),
    (error) => showError(error, startPage),
  );
}

startPage();
