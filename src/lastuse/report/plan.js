// The page of one plan. Names from the model reach the page only as `textContent`, or on a canvas.

const COLOURS = {
  activation: "#6ea3d6",
  recomputed: "#b394d1",
  scratch: "#f0a35e",
  result: "#7fbf7b",
  gradient: "#e58585",
};
const MOST_GROUPS = 40;
const MOST_IN_A_GROUP = 8;

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const expanded = (columns) =>
  Object.fromEntries(
    Object.entries(columns).map(([name, column]) => [name, column.codes?.map((code) => column.texts[code]) ?? column]),
  );
const [buffers, instructions] = [expanded(data.buffers), expanded(data.instructions)];
const everyBuffer = [...buffers.size.keys()];
const peakMoment = MemoryCurve.highest(data.alive);
const state = { moment: peakMoment, matches: null, nextMatch: 0, openGroups: new Set(), showsAll: false };

// Words

const bytesText = (count) => (count < 0 ? "−" : "") + MemoryMap.formatBytes(Math.abs(count), 1);
const counted = (count, one, many) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const totalOf = (indices) => indices.reduce((total, index) => total + buffers.size[index], 0);
const operatorOf = (number) => instructions.operator[number].split(".", 2).join(".").replace(/^aten\./, "");
const lineOf = (number) => instructions.source[number].replace(/^.*[\\/]/, "");
const moduleOf = (number) => instructions.module[number] || "the model";
const callOf = (number) => `${operatorOf(number)} in ${moduleOf(number)} (${lineOf(number)})`;
const instructionAt = (moment) => instructions.tick.findLastIndex((tick) => tick <= moment);

function whyAlive(index, running) {
  const next = buffers.readers[index].find((number) => number >= running);
  if (buffers.kind[index] === "scratch") return `the running ${operatorOf(buffers.maker[index])} works in it`;
  if (buffers.maker[index] === running) return "the running operation makes it";
  if (next === running) return "the running operation uses it";
  if (next !== undefined) return `used next by ${callOf(next)}`;
  if (buffers.kind[index] === "gradient") return "it is a gradient, which stays in .grad";
  if (buffers.kind[index] === "result") return "it is returned to the caller";
  return "the loop or branch around this operation still needs it";
}

function describe(index) {
  const [maker, last] = [buffers.maker[index], buffers.readers[index].at(-1)];
  return [
    `${buffers.label[index]}  ${buffers.type[index]}`,
    `${bytesText(buffers.size[index])}, ${buffers.kind[index]}, ${buffers.place[index]}`,
    `made by ${operatorOf(maker)} in ${moduleOf(maker)}`,
    instructions.source[maker],
    ...(last === undefined ? [] : [`last used by ${callOf(last)}`]),
  ];
}

// The table of what is alive

function addRow(body, tag, texts) {
  const row = body.insertRow();
  for (const text of texts) row.appendChild(document.createElement(tag)).textContent = text;
  row.lastChild.colSpan = 5 - texts.length;
  return row;
}

function addRemainder(body, indices, reveal) {
  const button = document.createElement("button");
  button.textContent = `Show ${counted(indices.length, "smaller buffer", "smaller buffers")}`;
  button.addEventListener("click", () => {
    reveal();
    listAlive();
  });
  addRow(body, "td", [bytesText(totalOf(indices)), ""]).lastChild.append(button);
}

function grouped(indices) {
  const both = (number) => `${moduleOf(number)}  ·  ${lineOf(number)}`;
  const key = { module: moduleOf, source: (number) => instructions.source[number], both }[element("grouping").value];
  const groups = new Map();
  for (const index of indices.sort((one, other) => buffers.size[other] - buffers.size[one])) {
    const name = key(buffers.maker[index]);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(index);
  }
  const totalled = [...groups].map(([name, members]) => ({ name, members, total: totalOf(members) }));
  return totalled.sort((one, other) => other.total - one.total);
}

function addGroup({ name, members, total }, running) {
  const body = element("alive").createTBody();
  addRow(body, "th", [bytesText(total), name]).title = instructions.source[buffers.maker[members[0]]];
  const shown = state.openGroups.has(name) ? members.length : MOST_IN_A_GROUP;
  for (const index of members.slice(0, shown)) {
    const label = `${buffers.label[index]}  ${buffers.type[index]}`;
    const cells = [bytesText(buffers.size[index]), label, operatorOf(buffers.maker[index]), whyAlive(index, running)];
    const row = addRow(body, "td", cells);
    row.title = buffers.place[index];
    row.dataset.buffer = index;
    row.addEventListener("click", () => zoomTo(index));
  }
  if (members.length > shown) addRemainder(body, members.slice(shown), () => state.openGroups.add(name));
}

function listAlive() {
  const { moment, matches } = state;
  const [table, running, level] = [element("alive"), instructionAt(moment), data.alive[moment]];
  const alive = everyBuffer.filter((index) => buffers.lower[index] <= moment && moment < buffers.upper[index]);
  const listed = alive.filter((index) => matches?.has(index) ?? true);
  const groups = grouped(listed);
  const shown = state.showsAll ? groups.length : MOST_GROUPS;
  for (const body of [...table.tBodies]) body.remove();
  for (const group of groups.slice(0, shown)) addGroup(group, running);
  const smaller = groups.slice(shown).flatMap((group) => group.members);
  if (smaller.length) addRemainder(table.createTBody(), smaller, () => (state.showsAll = true));
  const others = [
    [totalOf(alive) - totalOf(listed), "in buffers that do not match the search"],
    [level - totalOf(alive), "scratch that bypasses torch's allocator, less the inputs freed so far"],
  ];
  for (const [count, text] of others) if (count) addRow(table.createTBody(), "th", [bytesText(count), text]);
  const during = running in instructions.operator ? `, during ${callOf(running)}` : "";
  element("moment").textContent = `Alive ${moment === peakMoment ? "at the peak" : "then"}: ${bytesText(level)}${during}`;
  element("peak").hidden = moment === peakMoment;
}

function choose(moment) {
  curve.moment = state.moment = Math.min(Math.max(Math.floor(moment), 0), data.alive.length - 1);
  curve.draw();
  listAlive();
}

// The drawings

const curve = new MemoryCurve(element("curve"), data.alive, data.eager, {
  onSelect: choose,
  onPoint(moment) {
    const running = moment === null ? -1 : instructionAt(moment);
    const known = running in instructions.operator;
    element("reading").textContent = known ? `${bytesText(data.alive[moment])} during ${callOf(running)}` : "";
  },
});

const mapped = everyBuffer.filter((index) => buffers.offset[index] !== null);
const onMap = new Map(mapped.map((index, place) => [index, place]));
const mapColumn = (name) => [name, mapped.map((index) => buffers[name][index])];
const map = new MemoryMap(element("map"), Object.fromEntries(["label", "lower", "upper", "offset", "size"].map(mapColumn)), {
  lines: [{ label: "Lower bound", bytes: data.lowerBound }],
  timeLabel: "program order",
  colour: (place) => COLOURS[buffers.kind[mapped[place]]],
  describe: (place) => describe(mapped[place]),
  onSelect: (place, time) => choose(time),
});
map.whole = { ...map.whole, start: 0, length: data.alive.length, span: 1.05 * map.whole.span };
map.showAll();
element("map").hidden = element("whole").hidden = !mapped.length;
for (const kind of new Set(mapped.map((index) => buffers.kind[index]))) {
  const swatch = document.createElement("i");
  swatch.style.background = COLOURS[kind];
  element("legend").append(swatch, kind);
}

function zoomTo(index) {
  if (!onMap.has(index)) return;
  element("map").scrollIntoView({ block: "nearest" });
  map.zoomTo(onMap.get(index));
}

// Search

const searchable = everyBuffer.map((index) => {
  const made = ["operator", "module", "source"].map((column) => instructions[column][buffers.maker[index]]);
  return [buffers.label[index], buffers.kind[index], ...made].join("\n").toLowerCase();
});

function search() {
  const wanted = element("search").value.trim().toLowerCase();
  const found = everyBuffer.filter((index) => searchable[index].includes(wanted));
  Object.assign(state, { matches: wanted ? new Set(found) : null, nextMatch: 0 });
  map.highlight(wanted ? found.filter((index) => onMap.has(index)).map((index) => onMap.get(index)) : null);
  element("matches").textContent = wanted ? counted(found.length, "match", "matches") : "";
  listAlive();
}

function showNextMatch() {
  if (!state.matches?.size) return;
  const place = state.nextMatch++ % state.matches.size;
  const index = [...state.matches][place];
  element("matches").textContent = `${place + 1} of ${state.matches.size.toLocaleString("en")}`;
  choose(buffers.lower[index]);
  zoomTo(index);
}

element("search").addEventListener("input", search);
element("search").addEventListener("keydown", (event) => event.key === "Enter" && showNextMatch());
element("next").addEventListener("click", showNextMatch);
element("whole").addEventListener("click", () => map.showAll());
element("peak").addEventListener("click", () => choose(peakMoment));
element("grouping").addEventListener("change", listAlive);
element("compare").addEventListener("change", (event) => {
  curve.comparing = event.target.checked;
  curve.draw();
});
choose(peakMoment);
