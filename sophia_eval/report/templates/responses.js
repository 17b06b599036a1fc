// Drawing responses. Their text reaches the page through text nodes only, so nothing in it can become markup.
const WORDS = { fired: "gate fired", steered: "steered", overran: "overran", repeat: "repeats" };

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children) made.append(child);
  return made;
}

const stateClass = (state) => (state === null ? "" : `state-${state % COLOURS}`);
const tagsOf = (step) => [...(step.state === null ? [] : [`C${step.state}`]), ...step.flags.map((flag) => WORDS[flag])];
const names = (responses) => responses.map((each) => each.name).join(", ");

// Offsets count code points, as Python does.
function response(name, verdict, text, stored) {
  const steps = stored.steps.map(([start, end, size, state, bits]) => ({
    start, end, size, state, flags: FLAGS.filter((_, bit) => (bits >> bit) & 1),
  }));
  const pushed = stored.pushed.map(([start, end, first, size]) => ({ start, end, first, size }));
  return { ...stored, name, verdict, steps, pushed, letters: Array.from(text), blocks: [], bands: [], at: -1 };
}

// Brings a step into view. The step after the last is the answer.
function goTo(made, step, keepFocus = false) {
  made.at = Math.max(0, Math.min(step, made.steps.length));
  const start = made.steps[made.at]?.start ?? made.answer ?? made.letters.length;
  const block = (made.blocks.find((each) => each.end > start) ?? made.blocks.at(-1))?.drawn;
  document.querySelector(".band.here")?.classList.remove("here");
  made.bands[made.at].classList.add("here");
  if (!keepFocus) block?.focus({ preventScroll: true });
  block?.scrollIntoView({ block: "start" });
}

function drawStrip(made, longest) {
  const band = (classes, size, title, at) => {
    const drawn = Object.assign(element("span", `band ${classes.join(" ")}`), { title: `${title}: ${size} tokens` });
    drawn.style.flexGrow = size;
    drawn.onclick = () => goTo(made, at);
    return drawn;
  };
  const rest = made.tokens - made.steps.reduce((sum, step) => sum + step.size, 0);
  made.bands = [
    ...made.steps.map((step, at) =>
      band([stateClass(step.state), ...step.flags], step.size, [`Step ${at + 1}`, ...tagsOf(step)].join(" · "), at),
    ),
    band(["outside"], rest, "The answer, and tokens that were taken back", made.steps.length),
  ];
  const pushes = made.pushed.map(({ first, size }) => {
    const drawn = Object.assign(element("span", "push"), { title: `${size} steered tokens` });
    Object.assign(drawn.style, { left: `${(100 * first) / made.tokens}%`, width: `${(100 * size) / made.tokens}%` });
    return drawn;
  });
  const strip = element("div", "strip", ...made.bands, ...pushes);
  Object.assign(strip, { tabIndex: 0, role: "group", ariaLabel: `Steps of ${made.name}. Use the arrow keys.` });
  strip.style.width = `${(100 * made.tokens) / longest}%`;
  strip.onkeydown = (event) => {
    const to = { ArrowRight: made.at + 1, ArrowLeft: made.at - 1, Home: 0, End: made.steps.length }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    goTo(made, to, true);
  };
  const steered = made.steered ? `, ${made.steered} steered` : "";
  return [element("span", "", element("b", "", made.name), ` ${made.verdict}, ${made.tokens} tokens${steered}`), strip];
}

const cutsWithin = (edges, from, to) => [...new Set([from, to, ...edges.filter((at) => from < at && at < to)])].sort((one, other) => one - other);

// Letters [from, to) of a text, with those that any of these responses wrote under a push underlined.
function drawWords(responses, from, to) {
  const { letters } = responses[0];
  while (from < to && /\s/.test(letters[from])) from++;
  while (from < to && /\s/.test(letters[to - 1])) to--;
  const pushed = responses.flatMap((each) => each.pushed).filter((span) => span.start < to && from < span.end);
  const cuts = cutsWithin(pushed.flatMap((span) => [span.start, span.end]), from, to);
  return cuts.slice(1).map((end, at) => {
    const text = letters.slice(cuts[at], end).join("");
    return pushed.some((span) => span.start <= cuts[at] && cuts[at] < span.end) ? element("mark", "", text) : text;
  });
}

// Letters [from, to), which these responses share, step by step. A tag that only some have carries their names.
function drawShared(responses, from, to) {
  const cuts = cutsWithin(responses.flatMap((each) => each.steps.flatMap((step) => [step.start, step.end])), from, to);
  return cuts.slice(1).flatMap((end, at) => {
    const words = drawWords(responses, cuts[at], end);
    if (!words.length) return [];
    const steps = responses.map((each) => each.steps.find((step) => step.start <= cuts[at] && cuts[at] < step.end));
    const marks = steps.map((step) => (step ? tagsOf(step) : ["outside the reasoning"]));
    const tags = [...new Set(marks.flat())].map((tag) => {
      const having = responses.filter((_, place) => marks[place].includes(tag));
      return having.length < responses.length ? `${tag} (${names(having)})` : tag;
    });
    const state = steps.find((step) => step && step.state !== null)?.state ?? null;
    const text = Object.assign(element("span", "words", ...words), { dir: "auto" });
    const drawn = element("div", `block ${stateClass(state)}`, element("span", "tags", tags.join(" · ")), text);
    drawn.tabIndex = -1;
    for (const each of responses) each.blocks.push({ end, drawn });
    return [drawn];
  });
}

// The text that these responses share is drawn once. Where they part, each way gets a column, which may part again.
function drawBranch(responses, from = 0) {
  const { letters } = responses[0];
  let parting = from;
  while (parting < letters.length && responses.every((each) => each.letters[parting] === letters[parting])) parting++;
  const ways = new Map();
  for (const each of responses) ways.set(each.letters[parting], [...(ways.get(each.letters[parting]) ?? []), each]);
  const word = letters.slice(from, parting).findLastIndex((letter) => /\s/.test(letter));
  const to = ways.size > 1 ? from + word + 1 : parting;
  const shared = drawShared(responses, from, to);
  const branch = element("section", "branch", element("div", "", element("h3", "", names(responses)), ...shared));
  if (ways.size > 1) branch.append(element("div", "ways", ...[...ways.values()].map((some) => drawBranch(some, to))));
  branch.style.flexGrow = new Set(responses.map((each) => each.letters.join(""))).size;
  return branch;
}
