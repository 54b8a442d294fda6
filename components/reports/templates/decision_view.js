// Draws one image at a time from the store, and turns keys and clicks into decisions on that image.
// Users' text only ever reaches the page as text nodes and attribute values.
//
// A page's own script calls `start` with its rules:
//   rowFor(item, label)   the decision that gives the image a label, and labelIn(row) the reverse
//   label(item)           the label that an undecided image starts from
//   fits(item, row)       whether a decision still holds for the image
//   offered(item)         { first, near }, for the task's choices
//   detail(item, label)   a few words on a choice's button
//   actions(item, shown)  the main buttons, as { key, text, row }
//   describe(row)         a decision in words
//   comparisons(item)     the pictures to show beside it, as { caption, ids }
//   words                 what the page calls things
//   keys                  its own keys for "undo" and "type"
//   takesNewClasses       whether classes can be made; letters then start typing
const STRIP = 20;
const PROGRESS = { new: "not downloaded yet", downloaded: "downloaded", applied: "applied" };

const byId = (id) => document.getElementById(id);
const page = JSON.parse(byId("page").textContent);
const task = TASKS[page.task.kind](page.task);
const shelf = new Shelf("localStorage");
const store = new Store(shelf, { ...page.about, place: location.pathname }, { applied: page.applied, unlisted: page.unlisted, made: page.made, author: author() });

// The places are the images to decide, then the end, then the images that were decided before.
const END = { id: "end" };
const elsewhere = { title: "From other pages", items: [], more: 0 };
const sections = [...page.sections, page.settled, elsewhere].filter(Boolean);
const queue = page.sections.flatMap((section) => section.items);
const places = [...queue, END, ...(page.settled?.items ?? [])];
let rules, stranded, current = END, highlighted = 0;

function author() {
  const session = new Shelf("sessionStorage"), tab = session.get("shardline/tab") ?? Math.random().toString(36).slice(2, 8);
  session.set("shardline/tab", tab);
  return `${tab}${page.made.toString(36)}`;
}

// What the store says

function decisionOf(item) {
  const row = store.decision(item.id);
  return row && (item.isElsewhere || rules.fits(item, row)) ? row : undefined;
}

const isOpen = (item) => !decisionOf(item);
const pictureOf = (id) => byId(`picture-${id}`)?.textContent;

function context() {
  const known = new Set(page.task.classes), row = decisionOf(current);
  const labels = rules.takesNewClasses ? store.ids().map((id) => store.decision(id)).filter(Boolean).map(rules.labelIn) : [];
  const added = distinct(labels).filter(Boolean).flatMap(task.classesIn).filter((name) => !known.has(name));
  return { shown: (row && rules.labelIn(row)) || rules.label(current), added: distinct(added).sort(byCodePoint) };
}

// The buttons for the image in view. One without a picture can only have its decision taken back.
function buttons() {
  if (current === END) return { actions: [], choices: [], clearing: [] };
  const hasPicture = Boolean(pictureOf(current.id)), now = context(), row = decisionOf(current);
  const actions = (hasPicture ? rules.actions(current, now.shown) : []).map((action) => ({ ...action, isOn: same(action.row, row) }));
  const choices = (hasPicture ? task.choices({ ...rules.offered(current), ...now }) : []).map((choice) => ({
    isOn: Boolean(row) && rules.labelIn(row) === choice.label,
    ...choice,
    row: rules.rowFor(current, choice.label),
    stays: task.hasSwitches,
    detail: task.hasSwitches ? "" : rules.detail(current, choice.label),
  }));
  const clear = { key: "Delete", text: store.applied.has(current.id) ? "Withdraw" : "Clear", row: WITHDRAWN, stays: true };
  return { actions, choices, clearing: store.decision(current.id) ? [clear] : [] };
}

// What the text in the box could mean. A new class is never the highlighted match, so a typo cannot make one.
function typing() {
  const text = byId("typed").value, name = text.normalize("NFC").trim().replace(/\s+/g, " ");
  if (!name) return { matches: [], fault: "" };
  const now = context(), { matches, isExact, fault } = task.typed(name, now);
  const option = ({ text, label }) => ({ text, row: rules.rowFor(current, label), stays: task.hasSwitches });
  const found = { matches: matches.map(option), fault };
  if (!rules.takesNewClasses || isExact) return found;
  const faultInName = task.faultInName(name, now.added);
  if (faultInName) return { ...found, fault: matches.length ? "" : faultInName };
  return { ...found, newClass: { ...option({ text: `New class “${name}”`, label: task.withClass(name, now.shown) }), key: "Shift+Enter" } };
}

// What the user does

function decide({ row, stays }) {
  const item = current, place = queue.indexOf(item);
  store.decide(item.id, item.path, row);
  go(stays || place < 0 ? item : queue.slice(place + 1).find(isOpen) ?? END);
}

function go(item) {
  current = item;
  stopTyping();
  draw();
  byId("picture").scrollIntoView({ block: "nearest" });
}

function step(by) {
  go(places[places.indexOf(current) + by] ?? current);
}

function undo() {
  const id = store.undo();
  listElsewhere();
  go(places.find((item) => item.id === id) ?? current);
}

function stopTyping() {
  byId("typed").value = "";
  byId("typed").blur();
  highlighted = 0;
}

function download(from) {
  const href = URL.createObjectURL(new Blob([from.download()], { type: "text/csv" }));
  element("a", { href, download: from.fileName() }).click();
  refresh();
}

function enlarge(id, caption) {
  if (!pictureOf(id)) return;
  byId("large").replaceChildren(picture(id, caption), element("p", {}, caption));
  byId("large").showModal();
}

function refresh() {
  store.reload();
  stranded = store.stranded();
  listElsewhere();
  draw();
}

function listElsewhere() {
  const known = new Set(places.map((item) => item.id));
  for (const id of store.ids().filter((id) => !known.has(id) && store.decision(id))) {
    const note = "This image was on another page of the same work. It goes into the file too.";
    const item = { id, path: store.path(id), note, isElsewhere: true };
    elsewhere.items.push(item);
    places.push(item);
  }
}

function isInView() {
  const { top, bottom } = byId("picture").getBoundingClientRect(), middle = (top + bottom) / 2;
  return middle > 0 && middle < innerHeight;
}

// What a key does in the box, or nothing if the browser should handle it.
function commandInBox({ key, shiftKey }) {
  const { matches, newClass } = typing(), chosen = shiftKey ? newClass : matches[highlighted];
  const highlight = (by) => {
    highlighted = Math.max(0, Math.min(highlighted + by, matches.length - 1));
    drawTyping();
  };
  return {
    Enter: () => chosen && decide(chosen),
    Escape: () => go(current),
    ArrowDown: () => highlight(1),
    ArrowUp: () => highlight(-1),
  }[key];
}

function command(event) {
  const key = event.key.length === 1 ? event.key.toUpperCase() : event.key;
  const pressed = Object.values(buttons()).flat().find((each) => each.key === key);
  if (pressed) return () => (isInView() ? decide(pressed) : go(current));
  if (key === rules.keys.undo) return undo;
  if (key === "/" || key === rules.keys.type) return () => byId("typed").focus();
  if (key === " " && current !== END) return () => enlarge(current.id, current.path);
  const by = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[key];
  return by && (() => step(by));
}

function onKey(event) {
  const { key, target } = event, box = byId("typed"), isInBox = target === box;
  if (!key || event.isComposing || event.altKey) return;
  // Only moving and deleting text may repeat while a key is held.
  if (event.repeat && !/^(Arrow|Page|Tab)/.test(key) && !(isInBox && /^(Backspace|Delete)$/.test(key))) return event.preventDefault();
  const isForBrowser = !isInBox && target.matches("button, summary") && [" ", "Enter"].includes(key);
  const startsTyping = task.isNumeric ? /^[\d.,+-]$/ : rules.takesNewClasses && /^(\p{L}|Dead|Process)$/u;
  let act;
  if (byId("large").open) act = key === " " && (() => byId("large").close());
  else if (event.ctrlKey || event.metaKey) act = key.toLowerCase() === "z" && !event.shiftKey && !box.value && undo;
  else if (isForBrowser) return;
  else if (isInBox || box.value || (startsTyping && startsTyping.test(key))) {
    // Text that waits in the box keeps the keyboard, so that Enter never passes over it.
    if (key !== "Tab") box.focus();
    act = commandInBox(event);
  } else act = command(event);
  if (!act) return;
  event.preventDefault();
  act();
}

// Drawing

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const figure = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
const picture = (id, alt) => element("img", { src: `data:image/jpeg;base64,${pictureOf(id)}`, alt, decoding: "sync" });

function button(onclick, isOn, ...children) {
  const made = element("button", { onclick }, ...children);
  if (isOn !== undefined) made.setAttribute("aria-pressed", isOn);
  return made;
}

function decisionButton(option) {
  const { key, text, isOn, detail } = option;
  const made = button(() => decide(option), isOn, element("span", {}, text));
  if (key) made.prepend(element("kbd", {}, key));
  if (detail) made.append(element("small", {}, detail));
  made.dataset.key = key ?? "";
  return made;
}

function draw() {
  const left = queue.filter(isOpen).length, offered = buttons();
  drawHeader(left);
  drawStrip();
  byId("clearing").replaceChildren(...offered.clearing.map(decisionButton));
  byId("end").hidden = current !== END;
  byId("panel").hidden = current === END;
  if (current === END) drawEnd(left);
  else drawImage(offered);
}

function drawHeader(left) {
  const unsaved = store.countNew();
  byId("left").textContent = `${figure(left)} of ${figure(queue.length)} left`;
  Object.assign(byId("done"), { max: queue.length || 1, value: queue.length - left });
  byId("unsaved").textContent = unsaved ? `${figure(unsaved)} not downloaded` : "Nothing to download";
  byId("unsaved").className = unsaved ? "warn" : "muted";
  byId("forgetful").hidden = Boolean(shelf.storage) && !shelf.unkept.size;
  byId("undo").disabled = !store.canUndo();
  byId("previous").disabled = current === places[0];
  byId("next").disabled = current === places.at(-1);
  for (const name of document.querySelectorAll(".file-name")) name.textContent = store.fileName();
  byId("stranded").replaceChildren(...stranded.map((other) => element("p", { className: "note warn" },
    `The page that was here before, for ${other.about.title}, left ${counted(other.countNew(), rules.words.decision)} in no file. `,
    button(() => download(other), undefined, "Download that work"))));
  const filled = sections.filter(({ items }) => items.length);
  byId("sections").replaceChildren(...filled.map((section) => {
    const open = page.sections.includes(section) ? section.items.filter(isOpen) : undefined;
    const count = open ? `${figure(open.length)} left` : figure(section.items.length);
    return button(() => go(open?.[0] ?? section.items[0]), section.items.includes(current), section.title, element("small", {}, count));
  }));
}

function drawImage({ actions, choices }) {
  const item = current, row = decisionOf(item), progress = store.progress(item.id);
  const stage = byId("picture"), hasPicture = Boolean(pictureOf(item.id));
  if (stage.dataset.id !== item.id) {
    stage.replaceChildren(hasPicture ? picture(item.id, item.path) : "This page has no picture of it.");
  }
  Object.assign(stage.dataset, { id: item.id, action: row?.action ?? "" });
  const state = row ? rules.describe(row) : store.decision(item.id) ? rules.words.unfit : progress ? "Withdrawn" : rules.words.open;
  byId("state").replaceChildren(state, element("small", {}, PROGRESS[progress] ?? ""));
  byId("state").dataset.progress = progress;
  byId("path").textContent = item.path;
  byId("note").textContent = item.note;
  byId("actions").replaceChildren(...actions.map(decisionButton));
  byId("choices").replaceChildren(...choices.map(decisionButton));
  byId("typed").hidden = !hasPicture;
  byId("comparisons").replaceChildren(...(hasPicture ? rules.comparisons(item) : []).map(({ caption, ids }) =>
    element("figure", {}, element("figcaption", {}, caption),
      ...ids.map((id) => button(() => enlarge(id, caption), undefined, picture(id, caption))))));
  drawTyping();
}

function drawTyping() {
  const { matches, newClass, fault } = typing();
  const options = matches.map((match, place) => ({ ...match, key: place === highlighted ? "Enter" : "" }));
  byId("matches").replaceChildren(...[...options, newClass].filter(Boolean).map(decisionButton));
  byId("fault").textContent = fault;
}

function drawEnd(left) {
  const more = page.sections.reduce((sum, section) => sum + section.more, 0);
  const { done, none, open } = rules.words;
  byId("picture").replaceChildren(element("h2", {}, left ? "This is the end of the list" : queue.length ? done : none));
  Object.assign(byId("picture").dataset, { id: END.id, action: "" });
  Object.assign(byId("resume"), { hidden: !left, textContent: `Go back to ${counted(left, "image")} ${open.toLowerCase()}` });
  byId("more").textContent = more ? `Another ${counted(more, "image")} will come up once these decisions are applied.` : "";
}

// The images around the one in view. Their pictures are drawn again only when the strip moves on.
function drawStrip() {
  const section = sections.find(({ items }) => items.includes(current));
  const items = section?.items ?? page.sections.findLast(({ items }) => items.length)?.items ?? [];
  const place = section ? items.indexOf(current) : Math.max(0, items.length - 1), first = place - (place % STRIP);
  const shown = items.slice(first, first + STRIP), strip = byId("strip"), ids = shown.map((item) => item.id).join();
  if (strip.dataset.ids !== ids) {
    strip.dataset.ids = ids;
    strip.replaceChildren(...shown.map((item) => button(() => go(item), undefined,
      pictureOf(item.id) ? Object.assign(picture(item.id, item.path), { decoding: "async" }) : "…")));
  }
  shown.forEach((item, offset) => {
    const row = decisionOf(item), thumbnail = strip.children[offset];
    thumbnail.title = `${item.path}: ${row ? rules.describe(row) : rules.words.open}`;
    thumbnail.dataset.action = row?.action ?? "";
    thumbnail.setAttribute("aria-current", item === current);
  });
  byId("place").textContent = section ? `${figure(place + 1)} of ${figure(items.length)}` : "End";
}

function start(pageRules) {
  rules = pageRules;
  const clicks = {
    download: () => download(store),
    "download-at-end": () => download(store),
    undo,
    previous: () => step(-1),
    next: () => step(1),
    resume: () => go(queue.find(isOpen) ?? END),
    picture: () => enlarge(current.id, current.path),
    large: () => byId("large").close(),
  };
  for (const [id, onclick] of Object.entries(clicks)) byId(id).onclick = onclick;
  byId("typed").placeholder = task.prompt;
  byId("typed").oninput = () => {
    highlighted = 0;
    drawTyping();
  };
  document.onkeydown = onKey;
  // A clicked button does not take the keyboard, or Enter would press it again. Nor does the box, when the next image
  // has moved it under a double click.
  document.onmousedown = (event) => {
    const isStray = event.detail > 1 && event.target === byId("typed") && document.activeElement !== event.target;
    if (isStray || event.target.closest("button")) event.preventDefault();
  };
  // The second click of a double click would land on the next image's button.
  document.addEventListener("click", (event) => {
    if (event.detail > 1 && !event.target.closest("#previous, #next")) event.stopPropagation();
  }, true);
  // Another tab's download changes thousands of keys, which need only one drawing.
  let waiting;
  window.onstorage = () => {
    clearTimeout(waiting);
    waiting = setTimeout(refresh, 50);
  };
  window.onpageshow = (event) => event.persisted && refresh();
  window.onbeforeunload = (event) => {
    if (shelf.unkept.size && store.countNew()) event.preventDefault();
  };
  current = queue.find(isOpen) ?? END;
  refresh();
}
