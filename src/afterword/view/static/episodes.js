// A group side by side, one episode as a conversation, and one prompt through training.

const ROLES = { assistant: "Model", call: "Call", tool: "Result", user: "User", system: "System", prompt: "Prompt" };

const byReward = (samples) => [...samples].sort((a, b) => (b.reward ?? -1e300) - (a.reward ?? -1e300));
const advantageText = (value) => h(`span.${value > 0 ? "up" : value < 0 ? "down" : "soft"}`, signed(value));

function scores(sample) {
  const parts = Object.entries(sample.rewards);
  return h("p.scores",
    h("span", "reward ", h("b", formatted(sample.reward))),
    sample.check != null && h("span", "check ", h("b", formatted(sample.check))),
    sample.advantage != null && h("span", "advantage ", h("b", advantageText(sample.advantage))),
    parts.length > 1 && parts.map(([name, value]) => h("span", `${name} ${formatted(value)}`)),
    h("span", counted(sample.length, sample.unit.slice(0, -1))),
    sample.ending !== "eos" && h(`span.ending.${sample.ending}`, ENDINGS[sample.ending]));
}

/** Show the start of a sample, as a link to its episode if that is at hand. */
function sampleLink(where, sample) {
  const isHeld = !IS_REPORT || heldAnswer("group", { ...where, step: sample.step, group: sample.group });
  const content = [h("span.said", marked(sample.text)), scores(sample)];
  return isHeld ? h("a.sample", { href: linkTo("episode", where, sample) }, content) : h("div.sample", content);
}

function turns(list, urls = {}) {
  const picture = (name) => (Object.hasOwn(urls, name)
    ? h("img.picture", { src: urls[name], alt: "A picture that the model was shown" })
    : h("p.soft", `${name} cannot be shown.`));
  const part = (text, index) => (index % 2 ? h("span.thinking", { title: "Thinking" }, text) : text);
  return list.map(({ role, parts, pictures = [] }) => h(`div.turn.${Object.hasOwn(ROLES, role) ? role : ""}`,
    h("span.role", Object.hasOwn(ROLES, role) ? ROLES[role] : role),
    pictures.map(picture),
    h("p.text", parts.some(Boolean) ? parts.map(part) : marked(""))));
}

function factsCard(title, values) {
  return Object.keys(values).length > 0 && h("section.card", h("h3", title), facts(values));
}

function whereabouts(route, sample, title, buttons) {
  const { run, held_out, step } = route;
  const about = [sample.task && `task ${sample.task}`, sample.row != null && `row ${sample.row}`].filter(Boolean);
  return h("div.bar",
    h("div",
      h("p.soft", h("a", { href: link("samples", { run, held_out }) }, `${run}: ${held_out ? "held-out" : "training"} samples`),
        route.screen !== "prompt" && [" › ", h("a", { href: link("samples", { run, held_out, step }) }, `step ${step}`)]),
      h("h1", title, h("span.hint", about.join(" · ")))),
    h("span.buttons", buttons));
}

const promptButton = (route) => !IS_REPORT && button("This prompt over time", linkTo("prompt", route, route));

async function groupScreen(route) {
  const { groups, columns, samples, pictures } = await ask("group", route);
  const place = samples[0].group;
  const neighbour = (group) => group >= 0 && group < groups && linkTo("group", route, { ...route, group });
  const largest = Math.max(...samples.map((sample) => Math.abs(sample.advantage ?? 0)));
  const shared = JSON.stringify(samples[0].opening);
  const card = (sample) => h("article.card.member",
    largest > 0 && h("div.push", h(`span.${sample.advantage > 0 ? "up" : "down"}`,
      { style: { width: `${(50 * Math.abs(sample.advantage ?? 0)) / largest}%` } })),
    scores(sample),
    h("div.turns", JSON.stringify(sample.opening) !== shared && turns(sample.opening, pictures), turns(sample.turns, pictures)),
    h("a", { href: linkTo("episode", route, sample) }, "Open the episode"));
  const ranked = byReward(samples).sort((a, b) => (b.advantage ?? 0) - (a.advantage ?? 0));
  const nodes = [
    whereabouts(route, samples[0], `Group ${place + 1} of ${groups}`, [
      !IS_REPORT && [button("‹ Previous", neighbour(place - 1)), button("Next ›", neighbour(place + 1))],
      promptButton(route),
    ]),
    h("div.split", h("div.card.opening", turns(samples[0].opening, pictures)), factsCard("The row's columns", columns)),
    h("p.soft.caption", groupCaption(route, samples, largest)),
    h("div.members", ranked.map(card)),
  ];
  return { nodes };
}

function groupCaption(route, samples, largest) {
  if (route.held_out) return "These samples are held out, and are never trained on.";
  if (largest) return "The update pushed towards the samples with a green bar, and away from those with a red one.";
  if (samples.some((sample) => sample.advantage === 0)) return "Every advantage is 0, so this group's rewards taught nothing.";
  return "No advantages were recorded for this group, so it is ranked by reward.";
}

async function episodeScreen(route) {
  const { columns, samples, pictures } = await ask("group", route);
  const member = Number(route.member ?? 0);
  const sample = samples[member];
  if (!sample) throw new Refusal(`This group has only ${counted(samples.length, "sample")}.`);
  const neighbour = (other) => other && linkTo("episode", route, other);
  const nodes = [
    whereabouts(route, sample, samples.length > 1 ? `Episode ${member + 1} of ${samples.length}` : "Episode", [
      samples.length > 1 && [
        button("‹ Previous", neighbour(samples[member - 1])),
        button("Next ›", neighbour(samples[member + 1])),
        button("Its group", linkTo("group", route, sample)),
      ],
      promptButton(route),
    ]),
    h("div.split",
      h("div.card", scores(sample), turns(sample.opening, pictures), turns(sample.turns, pictures)),
      h("div", factsCard("The row's columns", columns), factsCard("Rewards", sample.rewards), factsCard("Notes", flatNotes(sample.notes)))),
  ];
  return { nodes };
}

/** List the numbers that rewards logged among the other notes. */
function flatNotes({ logged, ...others }) {
  return { ...others, ...logged };
}

async function promptScreen(route) {
  const found = await ask("prompt", route);
  const { sample, points, visits, pictures } = found;
  const line = (label, column, colour) => {
    const known = points.filter((point) => point[column] != null);
    const target = (index) => linkTo("group", route, { step: known[index][0], group: known[index][1] });
    return known.length > 1 && chart(label, [{ colour, target, steps: known.map((x) => x[0]), values: known.map((x) => x[column]) }]);
  };
  const visit = ({ size, samples }) => h("div.card.visit",
    h("div", h("h3", `Step ${samples[0].step}`), size > 1 && h("a", { href: linkTo("group", route, samples[0]) }, `All ${size}`)),
    samples.map((each) => sampleLink(route, each)));
  const spread = visits.length < points.length ? `, of which ${visits.length} are shown, evenly spread` : "";
  const nodes = [
    whereabouts(route, sample, "One prompt through training"),
    indexingNote(found),
    h("div.split",
      h("div",
        h("div.card.opening", turns(sample.opening, pictures)),
        h("p.soft.caption", `It was asked ${counted(points.length, "time")}${spread}.`,
          visits.some(({ size }) => size > 1) && " Each shows the best answer and the worst."),
        visits.map(visit)),
      h("div",
        h("div.charts", line("Its mean reward", 2, COLOURS[0]), line("Its mean check", 3, COLOURS[1])),
        factsCard("The row's columns", found.columns))),
  ];
  return { nodes, isIndexing: found.indexed != null };
}
