"use strict";
// Users' text only ever reaches the page as text nodes and attribute values.
const PAGE = 20;
const MOST_SWITCHES = 12, MOST_COMPLETIONS = 50;
const byId = (id) => document.getElementById(id);
const review = JSON.parse(byId("review").textContent);
const applied = new Map(review.applied.map((decision) => [decision.image_id, decision]));
let section = review.sections.find((each) => each.items.length) ?? review.sections[0];
let current = 0;
let decided = stored();

// All that depends on the task: how labels are named, typed and switched.
const oneLabel = {
  prompt: "Another class",
  advice: "Choose one of the classes.",
  caption: (name, image) => `${name === image.label ? "Its label" : "Suggested"}: ${name}`,
  typed: (text) => (review.present.includes(text) ? text : undefined),
  completions: () => review.present,
  switches: () => [],
};

const oneNumber = {
  ...oneLabel,
  prompt: "Another number",
  advice: "Write a number, such as 2 or -0.5.",
  typed: (text) => (/^[+-]?(\d+[.,]?\d*|[.,]\d+)$/.test(text.trim()) ? String(Number(text.replace(",", "."))) : undefined),
  completions: () => (review.classes.length > MOST_COMPLETIONS ? [] : review.classes),
};

function severalLabels({ separator, none, order }) {
  const labelsIn = (name) => (name === none ? [] : name.split(separator));
  const nameOf = (labels) => order.filter((label) => labels.includes(label)).join(separator) || none;
  return {
    prompt: `Other labels: a${separator}b`,
    advice: `Write labels of this data with ${separator} between them, or ${none}.`,
    caption: (name, image) => `${labelsIn(image.label).includes(name) ? "Others with its label" : "Perhaps missing"}: ${name}`,
    typed(text) {
      const labels = labelsIn(text.trim()).map((label) => label.trim()).filter(Boolean);
      return (labels.length || text.trim() === none) && labels.every((label) => order.includes(label)) ? nameOf(labels) : undefined;
    },
    completions(text) {
      const done = text.slice(0, text.lastIndexOf(separator) + 1);
      const begun = text.slice(done.length).trim().toLowerCase();
      const open = done ? order.filter((label) => !labelsIn(done).includes(label)) : [none, ...order];
      return open.filter((label) => label.toLowerCase().includes(begun)).slice(0, MOST_COMPLETIONS).map((label) => done + label);
    },
    switches(place, image, chosen) {
      const on = labelsIn(chosen);
      const near = [...on, ...labelsIn(image.label), ...labelsIn(section.items[place].suggested ?? none)];
      const offered = order.length > MOST_SWITCHES ? order.filter((label) => near.includes(label)) : order;
      const switched = (label) => nameOf(on.includes(label) ? on.filter((other) => other !== label) : [...on, label]);
      const buttons = offered.map((label) => button(label, on.includes(label), () => decide(place, "relabel", switched(label), place)));
      return [element("div", { className: "controls switches" }, ...buttons)];
    },
  };
}

const task = review.sets ? severalLabels(review.sets) : review.numeric ? oneNumber : oneLabel;

function stored() {
  try {
    return JSON.parse(localStorage.getItem(review.store)) ?? {};
  } catch {
    byId("unsaved").hidden = false;
    return {};
  }
}

function remember() {
  try {
    localStorage.setItem(review.store, JSON.stringify(decided));
  } catch {
    byId("unsaved").hidden = false;
  }
}

// The file may have been edited since, so once a run has applied a decision, the file's word counts.
function forgetApplied() {
  for (const [id, decision] of Object.entries(decided)) {
    if (applied.has(id) && decision.before !== JSON.stringify(applied.get(id))) delete decided[id];
  }
}

function decide(place, action, newLabel = "", next = action ? place + 1 : place) {
  const image = review.images[section.items[place].row];
  const earlier = applied.get(image.id);
  const shown = image.label;
  // A row always starts from the source's label, which an earlier correction may have replaced.
  const label = earlier?.action === "relabel" && earlier.new_label === shown ? earlier.label : shown;
  const wanted = action === "relabel" ? newLabel : shown;
  if (!action) {
    delete decided[image.id];
  } else {
    const kind = action === "drop" ? "drop" : wanted === label ? "keep" : "relabel";
    const new_label = kind === "relabel" ? wanted : "";
    decided[image.id] = { image_id: image.id, path: image.path, label, action: kind, new_label, before: JSON.stringify(earlier) };
  }
  remember();
  show(next);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function button(text, pressed, onclick) {
  const made = element("button", { onclick }, text);
  made.setAttribute("aria-pressed", pressed);
  return made;
}

function figure(rows, caption) {
  const pictures = rows.map((row) => review.images[row]).map((image) =>
    element("img", { src: `data:image/jpeg;base64,${image.jpeg}`, alt: image.path, title: image.path }));
  return element("figure", {}, ...pictures, element("figcaption", {}, caption));
}

function comparisons(item, image) {
  if (item.copies) {
    return item.copies.map((row) => figure([row], `${review.images[row].label}, in ${review.images[row].split}`));
  }
  return item.compared.map((label) =>
    figure((review.examples[label] ?? []).filter((row) => row !== item.row), task.caption(review.classes[label], image)));
}

function article(item, place) {
  const image = review.images[item.row];
  const { action = "", new_label = "" } = decided[image.id] ?? {};
  const { label } = image;
  const { suggested } = item;
  // To return to the source's label after a correction is stored as keeping it.
  const chosen = action === "keep" ? decided[image.id].label : new_label || label;
  const other = element("input", { placeholder: task.prompt, value: [label, suggested].includes(chosen) ? "" : chosen });
  other.setAttribute("list", "classes");
  other.onfocus = other.oninput = () =>
    byId("classes").replaceChildren(...task.completions(other.value).map((value) => element("option", { value })));
  other.onchange = () => {
    const typed = task.typed(other.value);
    other.setCustomValidity(typed === undefined ? task.advice : "");
    if (other.reportValidity()) {
      other.onchange = null;
      decide(place, "relabel", typed);
    }
  };
  const controls = element("div", { className: "controls" },
    button(`Keep as ${label}`, Boolean(action) && action !== "drop" && chosen === label, () => decide(place, "keep")),
    ...(suggested === undefined ? [] : [button(`Relabel as ${suggested}`, chosen === suggested, () => decide(place, "relabel", suggested))]),
    other,
    button("Drop", action === "drop", () => decide(place, "drop")),
    element("button", { disabled: !action, onclick: () => decide(place, "") }, "Undo"),
    element("span", { className: "muted why" }, `${item.note}. `, element("code", {}, image.path)));
  const pictures = element("div", { className: "gallery" }, figure([item.row], `${label}, in ${image.split}`), ...comparisons(item, image));
  const made = element("article", { className: place === current ? "current" : "" }, pictures, ...task.switches(place, image, chosen), controls);
  made.dataset.action = action;
  return made;
}

function show(place, scrolls = true) {
  const { items, count } = section;
  current = Math.max(0, Math.min(place, items.length - 1));
  const first = current - (current % PAGE);
  const page = items.slice(first, first + PAGE);
  byId("items").replaceChildren(...page.map((item, offset) => article(item, first + offset)));
  byId("sections").replaceChildren(...review.sections.map((each) =>
    button(`${each.title} (${each.count})`, each === section, () => openSection(each))));
  byId("tally").textContent = `${Object.keys(decided).length} decided`;
  const rest = count > items.length ? `. The other ${count - items.length} are in audit.json, and come up once these are decided.` : "";
  byId("place").textContent = items.length ? `${first + 1} to ${first + page.length} of ${items.length}${rest}` : "Nothing here.";
  Object.assign(byId("previous"), { disabled: !first, onclick: () => show(first - PAGE) });
  Object.assign(byId("next"), { disabled: first + PAGE >= items.length, onclick: () => show(first + PAGE) });
  if (scrolls) document.querySelector(".current")?.scrollIntoView({ block: "nearest" });
}

function openSection(chosen) {
  section = chosen;
  const undecided = section.items.findIndex((item) => !decided[review.images[item.row].id]);
  show(undecided, undecided > 0);
}

function cell(text) {
  const inert = /^[=+\-@\t\r']/.test(text) ? `'${text}` : text;  // or a spreadsheet would run it
  return `"${inert.replaceAll('"', '""')}"`;
}

function download() {
  const decisions = new Map([...applied, ...Object.entries(decided)]);
  const rows = [review.columns, ...[...decisions.values()].map((decision) => review.columns.map((name) => decision[name]))];
  const text = `\ufeff${rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("")}`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  element("a", { href, download: "shardline-corrections.csv" }).click();
}

const KEYS = {
  k: () => decide(current, "keep"),
  d: () => decide(current, "drop"),
  u: () => decide(decided[review.images[section.items[current].row].id] ? current : Math.max(0, current - 1), ""),
  o: () => document.querySelector(".current input").focus(),
  r: () => {
    const { suggested } = section.items[current];
    if (suggested !== undefined) decide(current, "relabel", suggested);
  },
  ...Object.fromEntries([..."123456789"].map((digit, place) =>
    [digit, () => document.querySelectorAll(".current .switches button")[place]?.click()])),
  arrowdown: () => show(current + 1),
  arrowup: () => show(current - 1),
};

document.onkeydown = (event) => {
  if (event.key === "Escape") event.target.blur();
  const act = KEYS[event.key?.toLowerCase()];
  if (!act || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input") || !section.items.length) return;
  event.preventDefault();
  act();
};
// Another tab has decided something.
window.onstorage = () => {
  decided = stored();
  forgetApplied();
  show(current, false);
};
byId("download").onclick = download;
forgetApplied();
remember();
openSection(section);
