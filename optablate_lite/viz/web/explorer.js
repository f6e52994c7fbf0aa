// What every explorer uses.
const $ = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const percent = (share) => `${Math.round(100 * share)}%`;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// A new element. Children that are strings become text, never markup.
function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// The red, green and blue of a place between 0 (pale) and 1 (dark) on the scale of sizes.
const SCALE = [[250, 249, 243], [205, 205, 226], [146, 138, 194], [92, 68, 150], [42, 20, 84]];
function shade(place) {
  const along = clamp(place, 0, 1) * (SCALE.length - 1);
  const stop = Math.min(Math.floor(along), SCALE.length - 2);
  return SCALE[stop].map((start, i) => Math.round(start + (along - stop) * (SCALE[stop + 1][i] - start)));
}

function drawScale(low, high) {
  const ramp = el("i", { style: `background: linear-gradient(90deg, ${SCALE.map((c) => `rgb(${c})`)})` });
  $("scale").replaceChildren(low, ramp, high);
}
