"use strict";
// A run's text reaches the page only through textContent, so none of it is taken for markup.
const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("run").textContent);
const { steps } = run;
const [slider, map] = [byId("slider"), byId("map")];
const MARGIN = { left: 44, top: 36, bottom: 4 };
const MAP_HEIGHT = 420;
const INK = "#1c2530";
let chosen = null; // The position whose confidence is spelled out.

// Each position's tokens in turn, with the steps that wrote them and that took them back.
const tenures = run.pieces.map((piece, place) =>
  run.given.includes(place) ? [{ from: -1, until: Infinity, piece }] : []);
const lastPiece = (place) => (run.ends.includes(place) ? "∎" : run.pieces[place]);
steps.forEach((step, from) =>
  step.committed.forEach((place) => tenures[place].push({ from, until: Infinity, piece: lastPiece(place) })));
for (const { place, step, piece } of run.revised) {
  Object.assign(tenures[place].findLast(({ from }) => from < step), { until: step, piece });
}
const standing = (place, taken) => tenures[place].find(({ from, until }) => from < taken && taken <= until);
const rowHeight = Math.max(1, Math.min(22, MAP_HEIGHT / steps.length));
const hue = (step) => (step.fast ? "32 95%" : "205 80%");
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function add(parent, tag, text = "", className = "") {
  const element = Object.assign(document.createElement(tag), { textContent: text, className });
  return parent.appendChild(element);
}

function drawAnswer(taken) {
  const answer = byId("answer");
  answer.replaceChildren();
  tenures.slice(0, run.length).forEach((own, place) => {
    const now = standing(place, taken);
    // Once its place is filled it goes, or a sampler that revises much would bury the answer.
    const gone = own.findLast(({ until }) => until < taken);
    const isSettled = now && (now.from < taken - 1 || taken === steps.length || now.piece === gone?.piece);
    if (gone && !isSettled) add(answer, "del", gone.piece).title = `taken back in step ${gone.until + 1}`;
    const [token, n] = [add(answer, "span", now?.piece ?? "░"), now?.from];
    token.dataset.place = place;
    token.title = describe(place, taken);
    token.classList.toggle("chosen", place === chosen);
    if (!now) return token.classList.add("mask");
    if (n < 0) return token.classList.add("given");
    token.classList.toggle("fast", steps[n].fast);
    token.classList.toggle("new", n === taken - 1 && taken < steps.length);
    token.style.background = `hsl(${hue(steps[n])} ${93 - (28 * n) / steps.length}%)`;
  });
}

function describe(place, taken) {
  const now = standing(place, taken);
  const percent = steps[now?.from ?? taken - 1]?.percents[place] ?? -1;
  const confidence = percent < 0 ? "" : `, confidence ${percent}%`;
  if (!now) return `position ${place}: not yet written${confidence}`;
  const origin = now.from < 0 ? "given" : `written in step ${now.from + 1}`;
  return `position ${place}: ${JSON.stringify(now.piece)}, ${origin}${confidence}`;
}

// The headline counts only the answer, so what a step wrote after its end is counted apart.
function summary(step, n) {
  const own = step.committed.filter((place) => place < run.length).length;
  const past = step.committed.length - own;
  const back = run.revised.filter((each) => each.step === n && each.place < run.length).length;
  return `step ${n + 1}${step.fast ? " (fast)" : ""}: ${count(own, "token")} of the answer` +
    `${past ? ` and ${past} past its end` : ""}${back ? `, ${back} taken back` : ""}; ` +
    `${count(step.computed, "position")} computed, ${step.view} in view`;
}

function mapLayout() {
  const whole = byId("whole").checked;
  const shown = whole ? run.pieces.length : Math.min(run.pieces.length, run.length + 4);
  const width = map.clientWidth;
  const right = width < 600 ? 80 : 150;
  return { shown, width, right, cell: (width - MARGIN.left - right) / shown };
}

function drawMap(taken) {
  const { shown, width, right, cell } = mapLayout();
  const height = MARGIN.top + rowHeight * steps.length + MARGIN.bottom;
  Object.assign(map, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = map.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const x = (place) => MARGIN.left + cell * Math.min(place, shown);
  const y = (n) => MARGIN.top + rowHeight * n;
  const fill = (colour, ...box) => Object.assign(pen, { fillStyle: colour }).fillRect(...box);
  const label = (text, left, top, textAlign = "left") =>
    Object.assign(pen, { fillStyle: INK, font: "12px system-ui", textBaseline: "middle", textAlign })
      .fillText(text, left, top);
  const barsAt = x(shown) + 16;
  const mostPositions = Math.max(1, ...steps.map((step) => step.computed));

  steps.forEach((step, n) => {
    pen.globalAlpha = n < taken ? 1 : 0.2;
    for (let place = 0; place < shown; place++) {
      const percent = step.percents[place] ?? -1;
      const colour = percent < 0 ? "#e6e9ed" : `hsl(160 45% ${96 - 0.68 * percent}%)`;
      if (percent >= 0 || standing(place, n)) fill(colour, x(place), y(n), cell + 0.5, rowHeight);
    }
    for (const place of step.committed.filter((place) => place < shown)) {
      const radius = Math.max(0.8, Math.min(2 * cell, rowHeight) / 5);
      pen.beginPath();
      pen.arc(x(place) + cell / 2, y(n + 0.5), radius, 0, 2 * Math.PI);
      Object.assign(pen, { fillStyle: "#fff", strokeStyle: INK, lineWidth: 0.7 }).fill();
      pen.stroke();
    }
    for (const { place } of run.revised.filter((each) => each.step === n && each.place < shown)) {
      fill("#c62828", x(place), y(n + 0.4), cell, Math.max(1, rowHeight / 5));
    }
    if (step.horizon) fill("#c2185b", x(step.horizon) - 1.5, y(n), 3, rowHeight);
    if (step.horizon > shown) label("›", x(shown) + 3, y(n + 0.5));
    const bar = ((right - 56) * step.computed) / mostPositions;
    fill(`hsl(${hue(step)} 62%)`, barsAt, y(n + 0.1), bar, rowHeight * 0.8);
    if (n % Math.ceil(14 / rowHeight) === 0) {
      label(n + 1, MARGIN.left - 6, y(n + 0.5), "right");
      label(step.computed, barsAt + bar + 4, y(n + 0.5));
    }
  });
  pen.globalAlpha = 1;
  Object.assign(pen, { strokeStyle: "#e67e00", lineWidth: 2 });
  for (const { first, last, span } of fastPhases().filter(({ first }) => first < taken)) {
    pen.strokeRect(x(span[0]), y(first), x(span[1]) - x(span[0]), y(last + 1) - y(first));
  }
  const stride = 2 ** Math.max(0, Math.ceil(Math.log2(40 / cell)));
  for (let place = 0; place < shown; place += stride) label(place, x(place), MARGIN.top - 8);
  label("step", 0, MARGIN.top - 8);
  label("position", MARGIN.left, 10);
  label("computed", barsAt, MARGIN.top - 8);
}

function fastPhases() {
  const phases = [];
  steps.forEach(({ fast, span }, n) => {
    if (!fast) return;
    if (steps[n - 1]?.fast) phases.at(-1).last = n;
    else phases.push({ first: n, last: n, span });
  });
  return phases;
}

function draw() {
  const taken = Number(slider.value);
  const step = steps[taken - 1];
  byId("moment").textContent = step ? summary(step, taken - 1) : "before the first step";
  byId("detail").textContent = chosen === null
    ? "For a confidence, click a token or the map, or press ← and → in the answer."
    : describe(chosen, taken);
  byId("play").textContent = timer ? "Pause" : taken < steps.length ? "Play" : "Replay";
  drawAnswer(taken);
  drawMap(taken);
}

function showPrinciples() {
  for (const { name, measure, rates } of run.principles) {
    const card = add(byId("principles"), "div");
    add(card, "h3", name);
    add(card, "p", measure);
    for (const [label, hits, cases] of rates) {
      const percent = cases ? Math.round((100 * hits) / cases) : 0;
      add(card, "p", `${label}: ${cases ? `${percent}% of ${cases}` : "no cases"}`);
      add(add(card, "div", "", "rate"), "div").style.width = `${percent}%`;
    }
  }
}

let timer = null;
function goTo(taken, playing = false) {
  clearTimeout(timer);
  const goesOn = playing && taken < steps.length;
  timer = goesOn ? setTimeout(goTo, Math.min(500, 8000 / steps.length), taken + 1, true) : null;
  slider.value = taken;
  draw();
}
function choose(place, places = run.length) {
  chosen = Math.max(0, Math.min(places - 1, place));
  draw();
}

const computed = steps.reduce((sum, step) => sum + step.computed, 0);
byId("headline").textContent =
  `${count(run.length, "token")} in ${count(steps.length, "step")}, ${count(computed, "position")} computed`;
byId("model").textContent = `${run.model}, sampler ${run.settings.sampler}, cache ${run.settings.cache}`;
byId("settings").textContent = Object.entries(run.settings).map((pair) => pair.join(" ")).join(", ");
byId("prompt").textContent = run.prompt;
byId("suffix").textContent = run.suffix;
if (run.settings.sampler !== "slowfast") {
  byId("slow-name").textContent = "written";
  byId("fast-key").hidden = byId("cycle-keys").hidden = true;
}
byId("revised-key").hidden = !run.revised.length;
slider.max = steps.length;
slider.oninput = () => goTo(Number(slider.value));
map.onclick = ({ offsetX, offsetY }) => {
  const { shown, cell } = mapLayout();
  goTo(Math.ceil((offsetY - MARGIN.top) / rowHeight));
  choose(Math.floor((offsetX - MARGIN.left) / cell), shown);
};
byId("answer").onclick = ({ target }) => target.dataset.place && choose(Number(target.dataset.place));
byId("text").onkeydown = (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!move) return;
  event.preventDefault();
  choose(chosen === null ? 0 : chosen + move);
  byId("answer").querySelector(".chosen").scrollIntoView({ block: "nearest" });
};
byId("play").onclick = () => (timer ? goTo(Number(slider.value)) : goTo(slider.value % steps.length, true));
byId("whole").onchange = window.onresize = draw;
showPrinciples();
goTo(steps.length);
byId("text").scrollTop = byId("answer").offsetTop - byId("text").offsetTop - 120;
