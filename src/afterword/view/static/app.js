// Draw the screen that the URL names, and draw it again when its runs change.

const SCREENS = {
  overview: overviewScreen, samples: samplesScreen, group: groupScreen,
  episode: episodeScreen, prompt: promptScreen, compare: compareScreen,
};
const POLL_MILLISECONDS = 2000;
const RUNS_AT_FIRST = 4;
const header = document.querySelector("header");
const main = document.querySelector("main");
const connection = h("span.connection", { role: "status" });
const newer = h("button.newer", { hidden: true, onclick: () => draw(false) }, "Show new samples");

let knownRuns = [];
let folders = [];
let drawn = {}; // what is on the screen: its URL, its runs' versions, and whether it lags behind them
let latestDraw = 0;
let isDrawing = false;
let isPressed = false;
let formTarget = null;
const scrolls = new Map(); // by URL, so that going back returns to the same place in a list

/** Go to a URL, and leave the field that is being typed in as it is. */
function goFromForm(target) {
  formTarget = target;
  location.hash = target;
}

/** Return the runs that the URL chooses, or else those that changed last. */
function shownRuns(route) {
  const recent = [...knownRuns].sort((a, b) => b.changed - a.changed).slice(0, IS_REPORT ? Infinity : RUNS_AT_FIRST);
  return knownRuns.filter((run) => (route.runs.length ? route.runs.includes(run.name) : recent.includes(run)));
}

function versions(route) {
  const shown = shownRuns(route);
  const isWatched = (run) => (route.run && route.screen !== "compare" ? run.name === route.run : shown.includes(run));
  return JSON.stringify(knownRuns.map((run) => [run.name, isWatched(run) && run.version]));
}

function headerNodes(route, shown) {
  const section = ["overview", "compare"].includes(route.screen) ? route.screen : "samples";
  const tab = (screen, label) => h("a", { href: link(screen), "aria-current": screen === section && "page" }, label);
  const chip = (run) => {
    const isShown = shown.includes(run);
    const runs = knownRuns.filter((other) => (other === run ? !isShown : shown.includes(other))).map((x) => x.name);
    return h("a.chip", { href: link(section, { runs }), "aria-current": isShown && "true", "data-key": `run ${run.name}` },
      dot(run.colour), run.name);
  };
  return [
    h("nav", h("b", "afterword"), tab("overview", "Overview"), tab("samples", "Samples"),
      knownRuns.length > 1 && tab("compare", "Compare"), connection),
    section !== "samples" && knownRuns.length > 1 && h("div.chips", { role: "group", "aria-label": "Runs to show" }, knownRuns.map(chip)),
  ];
}

function failure(error) {
  if (error.status === 401) {
    const submit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("key", event.target.key.value);
    };
    return h("form.filters", { onsubmit: submit },
      h("label.wide", h("span", "This view needs its key. Type it, and press Enter."), h("input", { name: "key", type: "password", autocomplete: "current-password" })));
  }
  return h("p.empty", prose(error.message), " ", h("a", { href: "#overview" }, "Go to the overview."));
}

async function screenFor(route, shown) {
  if (!knownRuns.length) {
    return { nodes: h("p.empty", `There is no run in ${folders.join(" or ")} at present. One will show here as soon as it starts.`) };
  }
  if (!shown.length) throw new Refusal(`There is no run called ${route.runs.join(" or ")} here. It may have been deleted.`);
  if (!Object.hasOwn(SCREENS, route.screen)) throw new Refusal("There is no such page.");
  return SCREENS[route.screen](route, shown);
}

async function draw(isNewPlace) {
  const number = ++latestDraw;
  const route = currentRoute();
  const shown = shownRuns(route);
  const state = { hash: location.hash, versions: versions(route) };
  isDrawing = true;
  main.setAttribute("aria-busy", isNewPlace);
  const screen = await screenFor(route, shown).catch((error) => ({ nodes: failure(error), isBehind: !(error instanceof Refusal) }));
  if (number !== latestDraw) return;
  isDrawing = false;
  main.removeAttribute("aria-busy");
  if (isPressed && !isNewPlace) return; // the click would be lost; the next poll draws it
  const isFromForm = formTarget === location.hash;
  formTarget = null;
  drawn = { ...state, isBehind: screen.isBehind || screen.isIndexing, isIndexing: screen.isIndexing };
  newer.hidden = true;
  const focus = focusKey(document.activeElement);
  replaceContent(header, h("div", headerNodes(route, shown)), false);
  replaceContent(main, h("div", screen.nodes), !isNewPlace || isFromForm);
  const focusable = [...document.querySelectorAll("a, [data-key], [name]")];
  const heir = focus && focusable.find((element) => focusKey(element) === focus);
  if (focus && document.activeElement === document.body) (heir || main).focus({ preventScroll: true });
  if (isNewPlace && !isFromForm) scrollTo(0, scrolls.get(location.hash) ?? 0);
  if (!IS_REPORT) document.title = `${route.run ?? (shown.map((run) => run.name).join(", ") || "No runs")} · afterword`;
  if (screen.isIndexing) draw(false);
}

/** Name a control so that its successor can be found after the page is drawn again. */
function focusKey(element) {
  if (!element || element === document.body) return null;
  if (element.matches("a.button, nav a")) return element.textContent;
  return element.getAttribute("data-key") ?? element.getAttribute("name") ?? element.getAttribute("href") ?? "elsewhere";
}

function replaceContent(parent, fresh, keepsField) {
  const field = document.activeElement;
  const twin = keepsField && field?.form && fresh.querySelector(`[name="${field.name}"]`);
  if (!twin) return parent.replaceChildren(fresh);
  // Moving the field would close its menu and lose its caret, so all that is around it is replaced.
  for (let [kept, model] = [field, twin]; model !== fresh; [kept, model] = [kept.parentNode, model.parentNode]) {
    const siblings = [...model.parentNode.childNodes];
    for (const node of [...kept.parentNode.childNodes]) if (node !== kept) node.remove();
    kept.before(...siblings.slice(0, siblings.indexOf(model)));
    kept.after(...siblings.slice(siblings.indexOf(model) + 1));
  }
}

/** Check whether new samples would move a list that is being read. */
function isReading(route) {
  const isList = route.screen === "samples" && route.step == null && !drawn.isIndexing;
  return !getSelection().isCollapsed || (isList && (scrollY > 200 || main.querySelector("tbody:hover, tbody:focus-within")));
}

function showConnection(text, kind = text) {
  if (connection.textContent === text) return; // writing it again would repaint the page at every poll
  connection.textContent = text;
  connection.className = `connection ${kind}`;
}

async function poll() {
  try {
    const found = await ask("runs");
    knownRuns = found.runs.map((run, index) => ({ changed: 0, ...run, colour: COLOURS[index % COLOURS.length] }));
    folders = found.folders;
    showConnection(IS_REPORT ? "report" : "live");
    const route = currentRoute();
    const isStale = drawn.versions !== versions(route) || drawn.isBehind;
    if (isStale && !isDrawing) {
      if (drawn.versions && isReading(route)) newer.hidden = false;
      else await draw(false);
    }
  } catch (error) {
    if (error.status !== 401) {
      showConnection("offline", "lost");
    } else if (!main.querySelector("[name=key]")) {
      drawn = {};
      main.replaceChildren(failure(error));
      main.querySelector("input").focus();
    }
  }
}

async function follow() {
  if (!document.hidden || !drawn.versions) await poll();
  if (!IS_REPORT) setTimeout(follow, POLL_MILLISECONDS);
}

addEventListener("hashchange", () => draw(true));
addEventListener("scroll", () => drawn.hash === location.hash && scrolls.set(drawn.hash, scrollY));
addEventListener("pointerdown", (event) => (isPressed = event.button === 0 && !event.target.closest("select")));
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => (isPressed = false));
addEventListener("keydown", (event) => {
  const search = main.querySelector("[name=search]");
  if (event.key !== "/" || event.target.form || !search) return;
  event.preventDefault();
  search.focus();
});
history.scrollRestoration = "manual";
document.body.append(newer);
follow();
