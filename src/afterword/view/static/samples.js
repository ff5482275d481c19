// All of a run's samples, filtered, searched and sorted. A report has an excerpt in their place.

const ENDINGS = { eos: "ended", length: "cut off", failed: "failed" };

async function samplesScreen(route, shown) {
  route = { ...route, run: route.run ?? shown[0].name };
  if (IS_REPORT) return { nodes: excerpt(route, shown) };
  const found = await ask("samples", route);
  const change = (values) => link("samples", { ...route, page: null, ...values });
  const page = Number(route.page ?? 0);
  const pages = Math.ceil(found.count / found.page_size);
  const results = h("div.results",
    h("div.bar",
      h("p", { role: "status" }, h("b", counted(found.count, "sample")), found.count < found.size && ` of ${formatted(found.size)}`,
        route.step != null && ` at step ${route.step}`),
      route.step != null && h("span.buttons",
        button("‹ Earlier step", found.previous != null && change({ step: found.previous })),
        button("Later step ›", found.next != null && change({ step: found.next })),
        button("All steps", change({ step: null })))),
    indexingNote(found),
    found.damaged > 0 && notice(`${counted(found.damaged, "line")} of the log could not be read.`),
    found.mistake && notice(found.mistake),
    route.sort === "disagreement" && !found.mistake && route.order !== "up"
      && h("p.soft.caption", "First come the samples that the reward liked most and the check least."),
    found.samples.length ? samplesTable(route, found, change) : !found.mistake && h("p.empty", noSamples(route, found)),
    pages > 1 && h("div.bar", h("p.soft", `Page ${formatted(page + 1)} of ${formatted(pages)}`), h("span.buttons",
      button("‹ Previous", page > 0 && change({ page: page - 1 })),
      button("Next ›", page + 1 < pages && change({ page: page + 1 })))));
  return { nodes: [filterForm(route, found), results], isIndexing: found.indexed != null };
}

function noSamples(route, found) {
  if (found.size) return "No sample matches.";
  const kind = route.held_out ? "held-out samples" : "samples";
  return route.step == null ? `This run has logged no ${kind} so far.` : `No ${kind} were logged at this step.`;
}

function indexingNote({ indexed }) {
  return indexed != null && notice(h("progress", { value: indexed }),
    ` Reading the log: ${Math.floor(100 * indexed)}%. This shows what is in so far.`);
}

function filterForm(route, found) {
  const field = (label, control, size = "") => h(`label.${size}`, h("span", label), control);
  const input = (name, attributes) => h("input", { name, value: route[name], autocomplete: "off", ...attributes });
  const select = (name, choices) => {
    const chosen = route[name] ?? choices[0][0];
    const all = choices.some(([value]) => value === chosen) ? choices : [...choices, [chosen, chosen]];
    return h("select", { name }, all.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));
  };
  const same = (names) => names.map((name) => [name, name]);
  const parts = found.parts.length > 1 ? found.parts : [];
  const sorts = [
    ["", "step"], ...same(["reward", route.held_out ? [] : "advantage", found.has_check ? ["check", "disagreement"] : []].flat()),
    ...parts.map((name) => [`rewards/${name}`, name]), ...same(["length", "ending", found.tasks.length ? "task" : []].flat()),
  ];
  const example = found.has_check ? "reward > 0.5, check = 0" : parts.length ? `${parts[0]} = 0, advantage > 0` : "reward < 0.5, length > 20";
  const submit = (event) => {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.currentTarget));
    const now = currentRoute();
    const target = link("samples", { run: now.run ?? route.run, ...values });
    if (target !== location.hash) goFromForm(target);
  };
  return h("form.filters", { role: "search", onsubmit: submit, onchange: submit },
    field("Search", input("search", { type: "search", placeholder: "Any text  ( / )", "aria-keyshortcuts": "/" }), "wide"),
    field("Filter", input("where", { type: "search", placeholder: example }), "wide"),
    knownRuns.length > 1 && field("Run", select("run", same(knownRuns.map((run) => run.name)))),
    field("Samples", select("held_out", [["", "training"], ["1", "held-out"]])),
    field("Step", input("step", { type: "number", min: 0, placeholder: "all" }), "narrow"),
    (found.tasks.length > 0 || route.task != null) && field("Task", select("task", [["", "all"], ...same(found.tasks)])),
    field("Ending", select("ending", [["", "any"], ...Object.entries(ENDINGS)])),
    field("Sort by", select("sort", sorts)),
    field("Order", select("order", [["", "high to low"], ["up", "low to high"]])),
    h("button", { type: "submit", hidden: true }));
}

function samplesTable(route, found, change) {
  const has = (name) => found.samples.some((sample) => sample[name] != null);
  const plain = (name) => (sample) => formatted(sample[name]);
  const columns = [
    ["step", "Step", plain("step")],
    found.tasks.length > 0 && ["task", "Task", (sample) => sample.task],
    ["reward", "Reward", (sample) => h("b", formatted(sample.reward))],
    found.has_check && ["check", "Check", (sample) => h("b", formatted(sample.check))],
    has("advantage") && ["advantage", "Advantage", (sample) => advantageText(sample.advantage)],
    ...(found.parts.length > 1 ? found.parts.filter((name) => found.samples.some((x) => name in x.rewards)) : [])
      .map((name) => [`rewards/${name}`, name, (sample) => formatted(sample.rewards[name])]),
    ["length", found.samples[0].unit === "tokens" ? "Tokens" : "Characters", plain("length")],
    ["ending", "Ending", (sample) => h(`span.ending.${sample.ending}`, ENDINGS[sample.ending])],
  ].filter(Boolean);
  const isUp = route.order === "up";
  const heading = ([sort, label]) => {
    const isSorted = sort === (route.sort ?? "step");
    const href = change({ sort: sort === "step" ? null : sort, order: isSorted && !isUp ? "up" : null });
    return h("th.number", { "aria-sort": isSorted && (isUp ? "ascending" : "descending") },
      h("a", { href, "data-key": `sort ${sort}` }, label, isSorted && (isUp ? " ↑" : " ↓")));
  };
  const row = (sample) => h("tr",
    h("td.texts", h("a", { href: linkTo("episode", route, sample) },
      h("span.asked", marked(sample.prompt, route.search)), h("span.said", marked(sample.text, route.search)))),
    columns.map(([, label, cell]) => h("td.number", { "data-label": label }, cell(sample))),
    h("td.number", h("a", { href: linkTo("group", route, sample) }, "Group")));
  return h("table.samples", h("thead", h("tr", h("th", "Prompt and reply"), columns.map(heading), h("td"))),
    h("tbody", found.samples.map(row)));
}

/** Show the groups that a report holds, with each step in a column. */
function excerpt(route, shown) {
  const section = (run, held_out) => {
    const steps = heldAnswer("excerpt", { run: run.name, held_out });
    const where = { run: run.name, held_out };
    const card = (step, group) => {
      const ranked = byReward(heldAnswer("group", { ...where, step, group }).samples);
      return h("div.card", h("p.asked", ranked[0].prompt),
        [...new Set([ranked[0], ranked.at(-1)])].map((sample) => sampleLink(where, sample)),
        ranked.length > 1 && h("a", { href: linkTo("group", where, ranked[0]) }, `All ${ranked.length} side by side`));
    };
    const hint = held_out ? "With a check, those on which it disagrees most come first." : "The best and the worst of some groups.";
    return steps && [
      h("h2", dot(run.colour), `${run.name}: ${held_out ? "held-out" : "training"} samples`, h("span.hint", hint)),
      h("div.columns", Object.entries(steps).map(([step, groups]) =>
        h("section", h("h3", `Step ${step}`), groups.map((group) => card(step, group))))),
    ];
  };
  const splits = route.held_out ? [1, null] : [null, 1];
  const runs = [...shown].sort((a, b) => (b.name === route.run) - (a.name === route.run));
  return [
    notice("A report holds a few groups from early and late. To search and sort them all, run ", h("code", "afterword view"), " on the run's folder."),
    runs.map((run) => splits.map((held_out) => section(run, held_out))),
  ];
}
