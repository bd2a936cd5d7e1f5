// Filters the page's list of texts, and draws only those that are shown. Users' text reaches the
// page as text nodes, never as markup. audit.html holds the data: each row is an Article, its tags,
// the numbers of the tables' words that were counted in it, and the user's other data about it.
"use strict";

const byId = (id) => document.getElementById(id);
const { rows, tags, step } = JSON.parse(byId("data").textContent);
const [form, list, more] = ["filters", "texts", "more"].map(byId);
const menus = new Map();
let matching = rows;
let pattern = null;
let plainTexts = null;
// The number of the word in a table that was clicked, until the filters are changed by hand.
let link = null;
let isTyping = false;

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  for (const child of children) made.append(child);
  return made;
}

// The page's own marks, which are citations and verdicts, are no part of the text to search.
const isMark = (piece) => typeof piece !== "string" && ["citation", "verdict"].includes(piece[1]);
const textOf = (piece) => (typeof piece === "string" ? piece : isMark(piece) ? "" : piece[0]);
const lineText = (line) => line.map(textOf).join("");

// Returns a pattern for a whole word or phrase. In scripts without spaces, a word may start anywhere.
function wordPattern(query) {
  if (!query) return null;
  const unspaced = ["Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar"];
  const letter = `(?:(?![${unspaced.map((x) => `\\p{scx=${x}}`).join("")}])[\\p{L}\\p{M}\\p{N}])`;
  const within = `(?<=${letter})['\u2019]?${letter}|(?<=${letter}['\u2019])${letter}`;
  const boundary = `(?!${within})`;
  const literal = query
    .replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")
    .replace(/\s+/g, "\\s+")
    .replace(/['\u2019]/g, "['\u2019]");
  // The boundaries are slow to test, so they are tested only after the literal has been found.
  return new RegExp(`${literal}(?<=${boundary}${literal})${boundary}`, "giu");
}

// Returns the nodes for a part of a line that starts at `offset`, with the matches in it marked.
function marked(text, offset, matches) {
  const nodes = [];
  let done = 0;
  for (const match of matches) {
    const start = Math.max(match.index - offset, 0);
    const end = Math.min(match.index + match[0].length - offset, text.length);
    if (start >= end) continue;
    nodes.push(text.slice(done, start), element("mark", {}, text.slice(start, end)));
    done = end;
  }
  return [...nodes, text.slice(done)];
}

function pageMark([text, className, id, target]) {
  const anchor = target && { href: `#${target}`, ...(id && { id }) };
  return element(anchor ? "a" : "span", { className, dir: "ltr", ...anchor }, text);
}

function paragraph(line) {
  const matches = pattern ? [...lineText(line).matchAll(pattern)] : [];
  const made = element("p", { dir: "auto" });
  let offset = 0;
  for (const piece of line) {
    const nodes = marked(textOf(piece), offset, matches);
    if (typeof piece === "string") made.append(...nodes);
    else if (isMark(piece)) made.append(pageMark(piece));
    else made.append(element("span", { className: piece[1], title: piece[2] }, ...nodes));
    offset += textOf(piece).length;
  }
  return made;
}

function article([header, lines, footers, isFlagged]) {
  const about = header.flatMap((part) => [" · ", element("bdi", {}, part)]).slice(1);
  return element(
    "article",
    isFlagged ? { className: "flagged" } : {},
    element("header", {}, ...about),
    ...lines.flatMap(([label, line]) => [
      ...(label ? [element("h3", { className: "label" }, element("bdi", {}, label))] : []),
      paragraph(line),
    ]),
    ...footers.map((line) => element("footer", {}, line)),
  );
}

function showMore(count) {
  const start = list.childElementCount;
  for (const [content] of matching.slice(start, start + count)) list.append(article(content));
  more.hidden = list.childElementCount === matching.length;
}

// Shows the next texts, and moves the keyboard's focus to the first of them.
function goOn(count) {
  const start = list.childElementCount;
  showMore(count);
  Object.assign(list.children[start], { tabIndex: -1 }).focus();
}

// Returns the rows that the word admits. A table's word admits exactly those that the table counted.
function searched() {
  if (link !== null) return rows.filter(([, , links]) => links.includes(link));
  if (!pattern) return rows;
  plainTexts ??= rows.map(([[, lines], , , data]) =>
    [...lines.map(([, line]) => lineText(line)), ...data].join("\0"),
  );
  return rows.filter((_, row) => plainTexts[row].search(pattern) >= 0);
}

function applyFilters() {
  pattern = wordPattern(form.word.value.trim());
  const chosen = [...menus.values()].filter((menu) => menu.value);
  const found = searched();
  const admitted = (wanted) => found.filter(([, own]) => wanted.every((x) => own.includes(+x.value)));
  // A menu's counts follow all the other filters.
  for (const menu of menus.values()) {
    const counts = tags.map(() => 0);
    for (const [, own] of admitted(chosen.filter((x) => x !== menu))) for (const tag of own) counts[tag] += 1;
    for (const option of [...menu.options].slice(1)) {
      option.text = `${tags[option.value][1]} (${counts[option.value].toLocaleString("en")})`;
    }
  }
  matching = admitted(chosen);
  const [count, total] = [matching, rows].map((x) => x.length.toLocaleString("en"));
  form.count.value = `${count} of ${total} texts`;
  byId("clear").disabled = !address();
  list.replaceChildren();
  showMore(step);
}

// Returns the filters as the query of an address. Its fragment is left to the links within the page.
function address() {
  const values = [...menus].filter(([, menu]) => menu.value).map(([name, menu]) => [name, tags[menu.value][1]]);
  if (form.word.value) values.push(["word", form.word.value]);
  if (link !== null) values.push(["counted", link]);
  return String(new URLSearchParams(values));
}

function setFilters(query) {
  const values = new URLSearchParams(query);
  for (const [name, menu] of menus) {
    const tag = tags.findIndex((tag) => tag[0] === name && tag[1] === values.get(name));
    menu.value = tag < 0 ? "" : tag;
  }
  form.word.value = values.get("word") ?? "";
  link = values.has("counted") ? Number(values.get("counted")) : null;
  applyFilters();
}

// Gives the filters an entry in the browser's history. A typed word gets one, and not each letter.
function remember(isTyped = false) {
  const record = isTyped && isTyping ? "replaceState" : "pushState";
  isTyping = isTyped;
  history[record](null, "", location.pathname + (address() && `?${address()}`));
}

function listTexts(query) {
  setFilters(query);
  remember();
  byId("list").scrollIntoView();
  form.count.focus({ preventScroll: true });
}

function addMenus() {
  const order = new Intl.Collator("en", { numeric: true });
  for (const name of new Set(tags.map(([name]) => name))) {
    const options = [...tags.keys()]
      .filter((tag) => tags[tag][0] === name)
      .sort((a, b) => order.compare(tags[a][1], tags[b][1]))
      .map((tag) => new Option("", tag));
    menus.set(name, element("select", { name }, new Option("any", ""), ...options));
    byId("menus").append(element("label", {}, name, menus.get(name)));
  }
}

// Turns the names in a table's first column into buttons that list the texts behind each row.
function addButtons(table, filtersOf) {
  for (const [row, cell] of table.querySelectorAll("td:first-child").entries()) {
    const name = cell.textContent;
    const properties = { onclick: () => listTexts(filtersOf(name, row)), title: "List these texts" };
    cell.replaceChildren(element("button", properties, name));
  }
}

addMenus();
for (const table of document.querySelectorAll(".words")) {
  const [chosen, links] = [table.dataset.tags, table.dataset.links].map((x) => JSON.parse(x));
  addButtons(table, (word, row) => ({ ...chosen, word, counted: links[row] }));
}
if (menus.has("Cited document")) {
  addButtons(document.querySelector(".documents"), (name) => ({ "Cited document": name }));
}
form.oninput = (event) => {
  link = null;
  applyFilters();
  if (byId("list").getBoundingClientRect().top < 0) byId("list").scrollIntoView();
  remember(event.target === form.word);
};
form.onsubmit = (event) => event.preventDefault();
window.onpopstate = () => {
  isTyping = false;
  // A link within the page changes no filter, and its text must stay drawn.
  if (String(new URLSearchParams(location.search)) !== address()) setFilters(location.search);
};
byId("clear").onclick = () => listTexts("");
byId("fold").onclick = ({ target }) => target.setAttribute("aria-expanded", target.getAttribute("aria-expanded") !== "true");
byId("fold").hidden = !menus.size;
byId("next").onclick = () => goOn(step);
byId("all").onclick = () => goOn(Infinity);
byId("unfiltered").remove();
form.hidden = false;
setFilters(location.search);
