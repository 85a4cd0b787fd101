// The ranked photos in two lists: the matches, and the nearest other photos.

import { createHtml, getElement, hasModifier } from "./dom.js";
import { describeProbability, formatCount, formatDate, formatPercent, isMatch } from "./format.js";
import { createPhoto, drawBoxes } from "./photo.js";

const THUMBNAIL_SIDE = 640;
const grid = getElement("grid");

const getTiles = () => [...grid.querySelectorAll("li")];

function createTile(response, result, url, onOpen) {
  const handleClick = (event) => {
    if (hasModifier(event)) return;
    event.preventDefault();
    onOpen(result.key);
  };
  const photo = createPhoto(result, THUMBNAIL_SIDE);
  drawBoxes(photo, response, result, result);
  const copyCount = result.copies?.length;
  const probabilityTitle = `It is ${describeProbability(result.probability)} that this photo fits the search`;
  return createHtml(
    "li",
    { "data-key": result.key, style: { "--ratio": result.width / result.height } },
    createHtml(
      "a",
      { href: url, on: { click: handleClick } },
      photo,
      createHtml(
        "p",
        {},
        createHtml("span", { class: "name", title: result.id }, result.id),
        copyCount &&
          createHtml(
            "span",
            { class: "copies", title: formatCount(copyCount, "copy", "copies") },
            `+${copyCount}`,
          ),
        createHtml("b", { class: "probability", title: probabilityTitle }, formatPercent(result.probability)),
      ),
      result.taken && createHtml("time", { datetime: result.taken }, formatDate(result.taken)),
    ),
  );
}

/**
 * Display `response.results`. `getUrl` and `onOpen` take a photo's key.
 * With `reuseTiles`, the photos already displayed keep their elements, and are not loaded again.
 */
export function renderGrid(response, getUrl, onOpen, reuseTiles) {
  const tileByKey = new Map(reuseTiles ? getTiles().map((tile) => [tile.dataset.key, tile]) : []);
  const getTile = (result) =>
    tileByKey.get(result.key) ?? createTile(response, result, getUrl(result.key), onOpen);
  const { matches = [], others = [] } = Object.groupBy(response.results, (result) =>
    isMatch(result) ? "matches" : "others",
  );
  getElement("matches").replaceChildren(...matches.map(getTile));
  getElement("others").replaceChildren(...others.map(getTile));
  getElement("others-section").hidden = !others.length;
}

export function focusTile(key, options) {
  getTiles()
    .find((tile) => tile.dataset.key === key)
    ?.firstChild.focus(options);
}

/** Return the tile with the nearest center in the row above (`direction` -1) or below (1) `origin`. */
function findTileInRow(tiles, origin, direction) {
  const getCenter = (tile) => tile.offsetLeft + tile.offsetWidth / 2;
  const getVerticalDistance = (tile) => (tile.offsetTop - origin.offsetTop) * direction;
  const getHorizontalDistance = (tile) => Math.abs(getCenter(tile) - getCenter(origin));
  return tiles
    .filter((tile) => getVerticalDistance(tile) > 0)
    .sort(
      (a, b) =>
        getVerticalDistance(a) - getVerticalDistance(b) ||
        getHorizontalDistance(a) - getHorizontalDistance(b),
    )[0];
}

grid.addEventListener("keydown", (event) => {
  const [tiles, tile] = [getTiles(), event.target.closest("li")];
  const findTarget = {
    ArrowLeft: () => tiles[tiles.indexOf(tile) - 1],
    ArrowRight: () => tiles[tiles.indexOf(tile) + 1],
    ArrowUp: () => findTileInRow(tiles, tile, -1),
    ArrowDown: () => findTileInRow(tiles, tile, 1),
  }[event.key];
  const target = !hasModifier(event) && findTarget?.();
  if (!target) return;
  event.preventDefault();
  target.firstChild.focus();
});
