"use strict";

const UNSURE = "";
const SETTLE_MS = 350; // a second click or tap so soon was aimed at what was there before
const byId = (id) => document.getElementById(id);
const { rows, pictures, questions, answers, others, file, command } = JSON.parse(byId("data").textContent);
const keysByName = new Map(Object.entries(answers).map(([key, { stored }]) => [stored, key]));
const unstored = new Map(); // the answers that the browser refused to keep
const state = { place: 0, marked: 0, clicked: -Infinity, saved: null };

// Each answer is stored by itself, under its image and by its class's name. So tabs and later runs share them.
function chosenFor(question) {
  let name = null;
  try {
    name = localStorage.getItem(question.storage);
  } catch {
    byId("unkept").hidden = false;
  }
  name = unstored.get(question.storage) ?? name;
  return name === UNSURE ? UNSURE : (keysByName.get(name) ?? null);
}

function store(question, key) {
  const name = key === UNSURE ? UNSURE : answers[key].stored;
  try {
    localStorage.setItem(question.storage, name);
    unstored.delete(question.storage);
  } catch {
    unstored.set(question.storage, name);
    byId("unkept").hidden = false;
  }
}

function firstOpen() {
  const place = questions.findIndex((question) => chosenFor(question) === null);
  return place < 0 ? questions.length : place;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children); // a string becomes text, never markup
  return made;
}

function answerButton(key, shortcut) {
  const { name, examples } = answers[key];
  const button = element("button", { className: "answer choice", onclick: () => choose(key) });
  button.setAttribute("aria-pressed", key === chosenFor(questions[state.place]));
  const shown = examples.map((src) => element("img", { src, alt: "An example" }));
  button.append(shortcut ? element("kbd", {}, shortcut) : "", " ", element("b", {}, name), element("span", {}, ...shown));
  return button;
}

function show() {
  const question = questions[state.place];
  const chosen = questions.map(chosenFor);
  const open = chosen.filter((key) => key === null).length;
  byId("asking").hidden = !question;
  byId("done").hidden = Boolean(question);
  byId("back").disabled = state.place === 0;
  byId("next").disabled = !question;
  byId("place").textContent = `${Math.min(state.place + 1, questions.length)} of ${questions.length}`;
  Object.assign(byId("progress"), { max: questions.length, value: questions.length - open });
  if (question) return ask(question, chosen[state.place]);
  const unsure = chosen.filter((key) => key === UNSURE).length;
  byId("summary").textContent = `Labelled: ${questions.length - open - unsure}. Cannot tell: ${unsure}. Left: ${open}.`;
  byId("resume").hidden = !open;
  const isSaved = state.saved?.text === table();
  const newer = state.saved ? `${state.saved.name} lacks your latest answers. Save again.` : "No file is saved yet.";
  byId("saving").textContent = isSaved ? `Saved as ${state.saved.name}, among your downloads.` : newer;
  byId("running").hidden = !isSaved;
  byId("command").textContent = isSaved ? command.replace(file, state.saved.name) : "";
}

function ask(question, chosen) {
  const offered = [...new Set([...question.answers, chosen || question.answers[0]])];
  byId("picture").src = pictures[question.picture];
  byId("question").textContent = question.text;
  byId("answers").replaceChildren(...offered.map((key, index) => answerButton(key, index < 9 && `${index + 1}`)));
  byId("another").hidden = others.length <= question.answers.length;
  byId("unsure").setAttribute("aria-pressed", chosen === UNSURE);
}

function go(place) {
  state.place = Math.max(0, Math.min(place, questions.length));
  document.activeElement.blur();
  byId("finding").hidden = true;
  byId("offering").hidden = false;
  show();
  scrollTo(0, 0);
}

function choose(key) {
  const question = questions[state.place];
  store(question, key);
  const recorded = `Recorded for ${state.place + 1}: ${key === UNSURE ? "cannot tell" : answers[key].name}`;
  const picture = element("img", { src: pictures[question.picture], alt: "" });
  byId("recorded").replaceChildren(picture, element("span", {}, recorded));
  go(state.place + 1);
}

function mark(place) {
  const matches = [...byId("matches").children];
  byId("search").focus({ preventScroll: true }); // so that Enter takes the marked one
  state.marked = Math.max(0, Math.min(place, matches.length - 1));
  matches.forEach((match, index) => match.classList.toggle("marked", index === state.marked));
  if (matches.length) byId("matches").scrollTop = matches[state.marked].offsetTop - byId("matches").clientHeight / 4;
}

function find() {
  const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[\s_-]+/g, " ").toLowerCase();
  const wanted = plain(byId("search").value.trim());
  const matches = others
    .map((key) => ({ key, name: plain(answers[key].name) }))
    .filter(({ name }) => wanted.split(" ").every((word) => name.includes(word)));
  const better = (a, b) => b.name.startsWith(wanted) - a.name.startsWith(wanted) || a.name.length - b.name.length;
  byId("matches").replaceChildren(...(wanted ? matches.sort(better) : matches).map(({ key }) => answerButton(key)));
  mark(0);
}

function startFinding() {
  byId("offering").hidden = true;
  byId("finding").hidden = false;
  byId("search").value = "";
  find();
  byId("search").focus({ preventScroll: true });
  scrollTo(0, 0);
}

function table() {
  const filled = rows.map((row) => [...row]);
  for (const question of questions) {
    const key = chosenFor(question);
    if (key !== null) filled[question.picture + 1][question.column] = key === UNSURE ? "" : answers[key].cell;
  }
  const quoted = (cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  return filled.map((row) => `${row.map(quoted).join(",")}\n`).join("");
}

// Each file gets a new name. A browser would number a repeated one, and the command would then read the older file.
function save() {
  const text = table();
  const moment = new Date(Math.max(Date.now(), (state.saved?.moment ?? 0) + 1000));
  const name = file.replace(".", `-${moment.toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-")}.`);
  const mark = /[^\0-\x7f]/.test(text) ? "\ufeff" : ""; // without it, Excel does not read UTF-8
  element("a", { download: name, href: URL.createObjectURL(new Blob([mark, text], { type: "text/csv" })) }).click();
  state.saved = { name, text, moment: moment.getTime() };
  go(questions.length);
}

function actionOf({ key, code, target }) {
  const press = (button) => button?.offsetParent && (() => button.click());
  if (!byId("finding").hidden) {
    return {
      Enter: target === byId("search") && press(byId("matches").children[state.marked]),
      ArrowDown: () => mark(state.marked + 1),
      ArrowUp: () => mark(state.marked - 1),
      Escape: () => go(state.place),
    }[key];
  }
  const digit = /^(?:Digit|Numpad)([1-9])$/.exec(code); // by its place, as some layouts need Shift for digits
  if (digit) return press(byId("answers").children[digit[1] - 1]);
  return {
    a: press(byId("another")),
    c: press(byId("unsure")),
    enter: target === document.body && press(byId("finish")),
    backspace: () => go(state.place - 1),
    arrowleft: () => go(state.place - 1),
    arrowright: () => go(state.place + 1),
  }[key.toLowerCase()];
}

function ignoreRepeatedClick(event) {
  if (!event.detail || !event.target.closest(".choice")) return; // a key's click has no detail
  if (event.detail > 1 || event.timeStamp - state.clicked < SETTLE_MS) event.stopPropagation();
  else state.clicked = event.timeStamp;
}

document.onkeydown = (event) => {
  const repeated = event.repeat && !event.key.startsWith("Arrow");
  const action = !(repeated || event.ctrlKey || event.metaKey || event.altKey) && actionOf(event);
  if (action) {
    event.preventDefault();
    action();
  }
};
document.addEventListener("click", ignoreRepeatedClick, { capture: true });
addEventListener("storage", show);
byId("back").onclick = () => go(state.place - 1);
byId("next").onclick = () => go(state.place + 1);
byId("resume").onclick = () => go(firstOpen());
byId("unsure").onclick = () => choose(UNSURE);
byId("another").onclick = startFinding;
byId("cancel").onclick = () => go(state.place);
byId("search").oninput = find;
byId("save").onclick = byId("finish").onclick = save;
go(firstOpen());
