// Runs compared: their rewards, the settings that differ, and the held-out prompts that each wins.

const COMPARED_CURVES = ["reward/mean", "eval/reward/mean", "eval/check/mean"];
const WINS_AT_FIRST = 10;

async function compareScreen(route, shown) {
  if (shown.length < 2) return { nodes: h("p.empty", "Choose two or more runs to compare.") };
  const runs = [];
  for (const { name, colour } of shown) {
    const run = await ask("overview", { run: name });
    const curves = Object.entries(run.curves).filter(([metric]) => COMPARED_CURVES.includes(metric));
    runs.push({ ...run, colour, curves: Object.fromEntries(curves) });
  }
  const first = runs.find((run) => run.name === route.run) ?? runs[0];
  const others = runs.filter((run) => run !== first);
  const second = others.find((run) => run.name === route.other) ?? others[0];
  const choose = (event) => goFromForm(link("compare", Object.fromEntries(new FormData(event.currentTarget))));
  const select = (label, name, choices, chosen) => h("label", h("span", label),
    h("select", { name }, choices.map((run) => h("option", { value: run.name, selected: run === chosen }, run.name))));
  const differences = await ask("comparison", { run: first.name, other: second.name }).then(
    (found) => heldOutDifferences(found, [first, second]),
    (error) => notice(error.message));
  const nodes = [
    h("div.charts", charts(runs, true)),
    h("h2", "Settings that differ"),
    h("div.card", settingsTable(runs, (name, values) => name !== "out" && new Set(values).size > 1)),
    h("h2", "Held-out prompts"),
    runs.length > 2 && h("form.filters", { onchange: choose }, select("One run", "run", runs, first), select("The other", "other", others, second)),
    h("div.results", differences),
  ];
  return { nodes };
}

function heldOutDifferences({ steps, measure, shared, wins }, pair) {
  if (!shared) return h("p.empty", "These two runs have no scored held-out prompt in common. Give both the same --eval-data.");
  const side = ({ mean, sample }, index) => h("div",
    h("h3", dot(pair[index].colour), pair[index].name, h("span.hint", `mean ${measure} ${formatted(mean)}`)),
    sampleLink({ run: pair[index].name, held_out: 1 }, sample));
  const card = (sides) => h("div.card", h("p.asked", sides[0].sample.prompt), h("div.pair", sides.map(side)));
  const list = ({ count, prompts }, index) => h("section",
    h("h3", `${pair[index].name} is better on ${counted(count, "prompt")}`,
      prompts.length < count && h("span.hint", `the ${prompts.length} widest gaps`)),
    prompts.slice(0, WINS_AT_FIRST).map(card),
    prompts.length > WINS_AT_FIRST && details(`More of ${pair[index].name}'s`, () => h("div", prompts.slice(WINS_AT_FIRST).map(card))));
  return [
    h("p.soft.caption", `By the ${measure} of ${pair[0].name} at step ${steps[0]} and ${pair[1].name} at step ${steps[1]}. `,
      `They tie on ${formatted(shared - wins[0].count - wins[1].count)} of the ${counted(shared, "prompt")} that they share.`),
    h("div.columns", wins.map(list)),
  ];
}
