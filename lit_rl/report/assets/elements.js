"use strict";

// Everything on the page is built here. Strings only ever become text nodes, so no completion can become markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const show = (node, ...children) => node.replaceChildren(...el("div", {}, children).childNodes);
const section = (id) => document.getElementById(id);
const heading = (title, ...controls) => el("div", { class: "heading" }, el("h2", {}, title), controls);
const note = (text) => el("p", { class: "note" }, text);
const figure = (label, text) => el("div", { class: "figure" }, el("b", {}, text), el("span", {}, label));
// Beyond the style sheet's colours, each is a golden angle from the last.
const colour = (index) => `var(--colour-${index}, oklch(0.7 0.14 ${index * 137.5}))`;
const swatch = (background) => el("i", { class: "swatch", style: `background: ${background}` });
const runLabel = (run) => [swatch(run.colour), run.name];

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const nearest = (items, target, key = (item) => item) =>
  items.reduce((a, b) => (Math.abs(key(b) - target) < Math.abs(key(a) - target) ? b : a));
const chunks = (items, size) => (items.length ? [items.slice(0, size), ...chunks(items.slice(size), size)] : []);
const valuesOf = (points = []) => points.map(([, value]) => value);

function number(value, digits = 3) {
  if (typeof value !== "number") return value ?? "–"; // a word, for what is not finite
  const size = Math.abs(value);
  const large = size >= 1e6;
  const rounded = !large && size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits));
  return (large || (size && size < 1e-3) ? rounded.toExponential() : String(rounded)).replaceAll("-", "−");
}

const counted = (count) => count.toLocaleString("en");
const stepRange = (first, last) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);
const percent = (share) => `${Math.round(100 * share)}%`;

function duration(seconds) {
  if (seconds < 120) return `${number(seconds, 2 + (seconds >= 100))} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}
