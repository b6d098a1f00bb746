"use strict";
// Text from models and users reaches the page through textContent only.
const samples = JSON.parse(document.getElementById("samples").textContent);
const [sampleBox, seatBox, leftBox, rightBox] = ["sample", "seat", "left", "right"].map(id => document.getElementById(id));

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function offer(box, labels, fallback) {
  const before = box.selectedOptions[0]?.textContent;
  box.replaceChildren(...labels.map(label => element("option", "", label)));
  box.selectedIndex = labels.includes(before) ? labels.indexOf(before) : Math.min(fallback, labels.length - 1);
}

function bars(move) {
  const chart = element("span", "bars");
  const top = Math.max(...move.probabilities);
  chart.title = move.probabilities.map((p, amount) => `${amount}: ${(100 * p).toFixed(1)}%`).join("\n");
  move.probabilities.forEach((p, amount) => {
    const bar = element("i", amount === move.contribution ? "chosen" : "");
    bar.style.height = `${(100 * p) / top}%`;
    chart.append(bar);
  });
  return chart;
}

// A round's prompt is stored as how many messages it keeps of the last round's, and those that it adds.
function prompt(sample, moves, round) {
  const fold = element("details", "");
  fold.append(element("summary", "", "Prompt"));
  fold.addEventListener("toggle", () => {
    const ids = moves.slice(0, round + 1).reduce((ids, move) => [...ids.slice(0, move.kept), ...move.added], []);
    for (const [role, content] of ids.map(id => sample.messages[id])) {
      const message = element("div", "message");
      message.append(element("b", "", role), element("span", "", content));
      fold.append(message);
    }
  }, { once: true });
  return fold;
}

function decision(sample, game, round) {
  const moves = game.seats[seatBox.selectedIndex];
  const move = moves[round];
  const line = element("div", "move");
  line.append(element("b", "", move.contribution));
  if (move.probabilities) line.append(bars(move));
  line.append(element("span", "note", `by seat: ${game.given[round].join(", ")} · points so far: ${move.total}`));
  for (const flag of ["failed", "truncated"]) if (move[flag]) line.append(element("span", "flag", flag));
  const cell = element("div", "");
  cell.append(line);
  if (move.reasoning) cell.append(element("div", "reasoning", move.reasoning));
  if (move.added) cell.append(prompt(sample, moves, round));
  return cell;
}

function show() {
  const sample = samples[sampleBox.selectedIndex];
  const games = [leftBox, rightBox].map(box => sample.games[box.selectedIndex]);
  const head = element("div", "round head");
  head.append(element("div", "", "Round"), ...games.map(game => element("div", "", game.title)));
  const rows = games[0].given.map((given, round) => {
    const differs = sample.paired && String(given) !== String(games[1].given[round]);
    const row = element("div", differs ? "round differs" : "round");
    row.append(element("div", "note", round + 1), ...games.map(game => decision(sample, game, round)));
    return row;
  });
  document.getElementById("rounds").replaceChildren(head, ...rows);
}

function choose() {
  const sample = samples[sampleBox.selectedIndex];
  const conditions = sample.games.map(game => game.condition);
  offer(seatBox, sample.seats, 0);
  offer(leftBox, conditions, 0);
  offer(rightBox, conditions, 1);
  show();
}

offer(sampleBox, samples.map(sample => sample.title), 0);
sampleBox.addEventListener("change", choose);
for (const box of [seatBox, leftBox, rightBox]) box.addEventListener("change", show);
choose();
