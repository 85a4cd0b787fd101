// A photo with a grounding's boxes over it. Boxes are positioned in percent, so they scale with the photo.

import { getThumbnailUrl, sendRequest } from "./api.js";
import { clampValue, createHtml } from "./dom.js";
import { showError } from "./errors.js";
import { formatPercent, MATCH_PROBABILITY } from "./format.js";
import { placeLabels } from "./label_placement.js";
import { getColorStyle } from "./palette.js";

/** Return {box, probability} for each box to draw for object `index`: all likely instances, if it is counted. */
export function listBoxes({ query, counts }, grounding, index) {
  if (counts[index]) {
    const { min_count = 1 } = query.objects[index];
    return grounding.instances[index].filter(
      ({ probability }, rank) => rank < min_count || probability >= MATCH_PROBABILITY,
    );
  }
  const box = grounding.boxes[index];
  return box ? [{ box, probability: grounding.confidences[index] }] : [];
}

function createBox({ width, height }, [x, y, boxWidth, boxHeight], objectIndex, label) {
  const margins = [y / height, 1 - (x + boxWidth) / width, 1 - (y + boxHeight) / height, x / width];
  const inset = margins.map((fraction) => `${clampValue(fraction, 0, 1) * 100}%`).join(" ");
  return createHtml(
    "div",
    {
      class: "box",
      "data-object": objectIndex,
      style: { inset, ...getColorStyle(objectIndex) },
    },
    createHtml("span", { class: "box-label" }, label),
  );
}

const getOffsetRectangle = ({ offsetLeft, offsetTop, offsetWidth, offsetHeight }) => ({
  x: offsetLeft,
  y: offsetTop,
  width: offsetWidth,
  height: offsetHeight,
});

function positionLabels(frame) {
  const boxes = [...frame.querySelectorAll(".box")];
  const boxRectangles = boxes.map(getOffsetRectangle);
  const labelSizes = boxes.map((box) => getOffsetRectangle(box.firstChild));
  const borderWidth = boxes[0]?.clientLeft;
  placeLabels(boxRectangles, labelSizes, getOffsetRectangle(frame)).forEach((placement, index) => {
    const label = boxes[index].firstChild;
    label.classList.toggle("unplaced", !placement);
    if (!placement) return;
    label.style.left = `${placement.x - boxRectangles[index].x - borderWidth}px`;
    label.style.top = `${placement.y - boxRectangles[index].y - borderWidth}px`;
  });
}

const resizeObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (target.isConnected) positionLabels(target);
    else resizeObserver.unobserve(target);
  }
});

/** Request the photo again to learn the cause, since an image's error event has no HTTP status. */
async function handleLoadError(frame, image) {
  const reloadImage = () => {
    delete frame.dataset.error;
    image.src = image.getAttribute("src");
  };
  const error = await sendRequest(image.src).then(
    () => Object.assign(new Error("A photo did not load."), { isRetryable: true }),
    (requestError) => requestError,
  );
  const isUnreadable = error.status === 404;
  frame.dataset.error = isUnreadable ? "This photo can no longer be read." : "This photo did not load.";
  if (!isUnreadable && frame.isConnected) showError(error, reloadImage);
}

/** Return the element for `result`'s photo, at most `side` pixels wide and high. */
export function createPhoto(result, side) {
  const image = createHtml("img", {
    loading: "lazy",
    src: getThumbnailUrl(result.key, side),
    alt: "",
    on: { error: () => handleLoadError(frame, image) },
  });
  const frame = createHtml(
    "div",
    { class: "photo", style: { "--ratio": result.width / result.height } },
    image,
  );
  resizeObserver.observe(frame);
  return frame;
}

/** Replace the boxes in `frame`, an element from `createPhoto`, with those of `grounding`. */
export function drawBoxes(frame, response, result, grounding, { showProbabilities = false } = {}) {
  for (const box of frame.querySelectorAll(".box")) box.remove();
  response.labels.forEach((name, index) => {
    for (const { box, probability } of listBoxes(response, grounding, index)) {
      const label = name + (showProbabilities ? ` ${formatPercent(probability)}` : "");
      frame.append(createBox(result, box, index, label));
    }
  });
  if (frame.isConnected) positionLabels(frame);
}
