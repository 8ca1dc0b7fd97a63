"use strict";

const MOST_MATCHES = 12;
const UNSURE = "";
const byId = (id) => document.getElementById(id);
const { rows, pictures, questions, answers, others, file, storage } = JSON.parse(byId("data").textContent);
const state = JSON.parse(localStorage.getItem(storage)) ?? { place: 0, chosen: questions.map(() => null) };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children); // a string becomes text, never markup
  return made;
}

function answerButton(key, shortcut) {
  const { name, examples } = answers[key];
  const button = element("button", { className: "answer", onclick: () => choose(key) });
  button.ariaPressed = key === state.chosen[state.place];
  const shown = examples.map((src) => element("img", { src, alt: "An example" }));
  button.append(shortcut ? element("kbd", {}, shortcut) : "", " ", element("b", {}, name), element("span", {}, ...shown));
  return button;
}

function show() {
  const question = questions[state.place];
  const open = state.chosen.filter((key) => key === null).length;
  byId("asking").hidden = !question;
  byId("done").hidden = Boolean(question);
  byId("finding").hidden = true;
  byId("back").disabled = state.place === 0;
  byId("place").textContent = `${Math.min(state.place + 1, questions.length)} of ${questions.length}`;
  Object.assign(byId("progress"), { max: questions.length, value: questions.length - open });
  if (!question) {
    const unsure = state.chosen.filter((key) => key === UNSURE).length;
    byId("summary").textContent = `Labelled: ${questions.length - open - unsure}. Cannot tell: ${unsure}. Left: ${open}.`;
    byId("resume").hidden = !open;
    return;
  }
  const chosen = state.chosen[state.place];
  const offered = [...new Set([...question.answers, chosen || question.answers[0]])];
  byId("picture").src = pictures[question.picture];
  byId("question").textContent = question.text;
  byId("answers").replaceChildren(...offered.map((key, index) => answerButton(key, index < 9 && `${index + 1}`)));
  byId("another").hidden = others.length <= question.answers.length;
  byId("unsure").ariaPressed = chosen === UNSURE;
}

function go(place) {
  state.place = Math.max(0, Math.min(place, questions.length));
  localStorage.setItem(storage, JSON.stringify(state));
  document.activeElement.blur();
  show();
  scrollTo(0, 0);
}

function choose(key) {
  state.chosen[state.place] = key;
  go(state.place + 1);
}

function find() {
  const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[\s_-]+/g, " ").toLowerCase();
  const wanted = plain(byId("search").value.trim());
  const matches = others
    .map((key) => ({ key, name: plain(answers[key].name) }))
    .filter(({ name }) => wanted.split(" ").every((word) => name.includes(word)))
    .sort((a, b) => b.name.startsWith(wanted) - a.name.startsWith(wanted) || a.name.length - b.name.length);
  byId("matches").replaceChildren(...matches.slice(0, MOST_MATCHES).map(({ key }) => answerButton(key)));
}

function startFinding() {
  byId("finding").hidden = false;
  byId("search").value = "";
  find();
  byId("search").focus();
  byId("search").scrollIntoView({ block: "center" });
}

function save() {
  const filled = rows.map((row) => [...row]);
  questions.forEach(({ picture, column }, index) => {
    if (state.chosen[index]) filled[picture + 1][column] = answers[state.chosen[index]].cell;
  });
  const quoted = (cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const text = filled.map((row) => `${row.map(quoted).join(",")}\n`).join("");
  const mark = /[^\0-\x7f]/.test(text) ? "\ufeff" : ""; // without it, Excel does not read UTF-8
  element("a", { download: file, href: URL.createObjectURL(new Blob([mark, text], { type: "text/csv" })) }).click();
  go(questions.length);
}

function actionOf({ key, code, target }) {
  const press = (button) => button?.offsetParent && (() => button.click());
  if (target === byId("search")) {
    return { Enter: target.value.trim() && press(byId("matches").firstChild), Escape: () => go(state.place) }[key];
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

document.onkeydown = (event) => {
  const action = !(event.repeat || event.ctrlKey || event.metaKey || event.altKey) && actionOf(event);
  if (action) {
    event.preventDefault();
    action();
  }
};
byId("back").onclick = () => go(state.place - 1);
byId("resume").onclick = () => go(state.chosen.indexOf(null));
byId("unsure").onclick = () => choose(UNSURE);
byId("another").onclick = startFinding;
byId("search").oninput = find;
byId("save").onclick = byId("finish").onclick = save;
show();
