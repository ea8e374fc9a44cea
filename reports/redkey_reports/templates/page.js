const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const search = document.querySelector("search");
const chooser = search.querySelector("select");
const input = search.querySelector("input");
const targetOf = new Map(all("option", chooser).map((option) => [option.value, option.dataset.target]));

// All that the filter can hide has a `subject`, and may have a `claim` and some `verdicts`.
const itemOf = (element) => ({ element, ...element.dataset });
const items = all("main [data-subject]").map(itemOf);
const matrices = all(".matrix table").map((table) => {
  const [head, ...rows] = table.rows;
  const across = table.parentElement.matches(".across");
  const cells = rows.flatMap((row) =>
    all("td[class]", row).map((element) => {
      const names = [head.cells[element.cellIndex].textContent, row.cells[0].textContent];
      const [subject, claim] = across ? names : names.reverse();
      return { element, subject, claim, verdicts: element.classList[0] };
    }),
  );
  return { head, rows, cells };
});
// Each result once: in a large run, some are only cells.
const results = [
  ...items.filter((item) => item.element.matches(".result")),
  ...matrices.flatMap((matrix) => matrix.cells.filter((cell) => cell.element.id)),
];
const namesOf = (item) => [item.subject, targetOf.get(item.subject), item.claim].filter(Boolean);
const names = [...new Set([...results, ...items].flatMap(namesOf))];

// The names that a typed word means: `bert` is not roberta, and `s1` not s10, if there is such a name.
function meantBy(word) {
  const escaped = word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
  const patterns = [`^${escaped}$`, `(?<![\\p{L}\\p{N}])${escaped}(?![\\p{L}\\p{N}])`, escaped];
  const found = patterns.map((pattern) => names.filter(RegExp.prototype.test, new RegExp(pattern, "iu")));
  return new Set(found.find((each) => each.length));
}

function filter({ subject, verdict, find }) {
  const typed = find.trim();
  const words = (targetOf.has(typed) ? [typed] : typed.split(/\s+/)).filter(Boolean).map(meantBy);
  const isChosen = (item) =>
    !subject || item.subject === subject || (!item.claim && item.subject === targetOf.get(subject));
  const isNamed = (item) => isChosen(item) && words.every((meant) => namesOf(item).some((name) => meant.has(name)));
  const has = (item, wanted) => !wanted || !item.verdicts || item.verdicts.split(" ").includes(wanted);
  const fits = (item) => isNamed(item) && has(item, verdict);

  for (const item of items) item.element.hidden = !fits(item);
  for (const { head, rows, cells } of matrices) {
    const named = cells.filter(isNamed);
    const shownRows = new Set(named.filter((cell) => has(cell, verdict)).map((cell) => cell.element.parentElement));
    const shownColumns = new Set([0, ...named.map((cell) => cell.element.cellIndex)]);
    for (const row of rows) row.hidden = !shownRows.has(row);
    for (const { cellIndex } of head.cells) {
      for (const row of [head, ...rows]) row.cells[cellIndex].hidden = !shownColumns.has(cellIndex);
    }
  }
  const named = results.filter(isNamed);
  const left = new Set(named.filter((result) => has(result, verdict)).map((result) => result.subject));
  for (const row of all("[data-subjects]")) {
    const stays = (name) => left.has(name) || fits({ subject: name, verdicts: row.dataset.verdicts });
    row.hidden = !JSON.parse(row.dataset.subjects).some(stays);
  }
  const filtered = ":is([data-subject], [data-subjects], .matrix tbody tr)";
  for (const group of all("main :is(section, .list, .matrix)")) {
    group.hidden = Boolean(group.querySelector(filtered)) && !group.querySelector(`${filtered}:not([hidden])`);
  }
  document.getElementById("nothing").hidden = left.size > 0 || !results.length;
  const lists = all("details.list:not([hidden])");
  if ((subject || verdict || typed) && lists.length <= 20) for (const list of lists) list.open = true;

  for (const button of all("button", search)) {
    const own = button.value;
    button.setAttribute("aria-pressed", own === verdict);
    const counted = named.filter((result) => result.claim && has(result, own));
    button.querySelector("b").textContent = counted.length.toLocaleString("en");
  }
  chooser.value = subject;
  input.value = find;
}

// The address is `#PLACE?subject=&verdict=&find=`. A notebook's frame has none, and no history.
const hasAddress = !location.protocol.startsWith("about");
const UNFILTERED = { subject: "", verdict: "", find: "" };
let view = { place: "", ...UNFILTERED };

function viewIn(hash) {
  const [place, query] = hash.slice(1).split("?");
  const chosen = new URLSearchParams(query);
  return { place, ...Object.fromEntries(Object.keys(UNFILTERED).map((key) => [key, chosen.get(key) ?? ""])) };
}

function addressOf({ place, ...chosen }) {
  const query = String(new URLSearchParams(Object.entries(chosen).filter(([, value]) => value)));
  return `#${place}${query && "?"}${query}`;
}

function show(next) {
  const differs = Object.keys(UNFILTERED).some((key) => next[key] !== view[key]);
  view = next;
  if (differs) filter(view);
}

function choose(change) {
  show({ ...view, place: "", ...change });
  if (hasAddress) history.replaceState(null, "", addressOf(view));
}

function arrive() {
  const place = document.getElementById(view.place);
  if (!place) return;
  if (place.closest("[hidden]")) choose({ place: view.place, ...UNFILTERED });
  for (let at = place; at; at = at.parentElement) if (at.matches("details")) at.open = true;
  const focus = place.querySelector(":scope > summary") ?? place;
  if (focus === place) place.tabIndex = -1;
  place.scrollIntoView();
  focus.focus({ preventScroll: true });
}

function follow(link) {
  const next = { ...view, place: link.getAttribute("href").slice(1) };
  if (hasAddress && addressOf(next) !== location.hash) {
    history.replaceState({ top: scrollY, link: all("a").indexOf(link) }, "");  // for Back
    history.pushState(null, "", addressOf(next));
  }
  show(next);
  arrive();
}

// `left` is where the reader was, if they left this address by a link.
function openAddress(left) {
  show(viewIn(location.hash));
  arrive();
  if (!left) return;
  all("a")[left.link]?.focus({ preventScroll: true });
  scrollTo(0, left.top);
}

async function copy(button) {
  const command = button.parentElement.querySelector("kbd");
  getSelection().selectAllChildren(command);
  let copied = true;
  try {
    await navigator.clipboard.writeText(command.textContent);
  } catch {
    copied = document.execCommand("copy");  // plain http and frames have no clipboard to write to
  }
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

// Long token rows scroll sideways; start them at the first marked column.
function showMarked(result) {
  for (const rows of all(":scope > .body .scroll", result)) {
    const marked = rows.querySelector(".marked");
    if (marked) rows.scrollLeft = marked.offsetLeft - rows.clientWidth * 0.6;
  }
}

document.addEventListener("click", (event) => {
  const { target } = event;
  if (target.matches(".copy")) return copy(target);
  const button = target.closest("search button");
  if (button) return choose({ verdict: button.value });
  const row = getSelection().isCollapsed ? target.closest(".targets tr") : null;
  const link = target.closest("a") ?? row?.querySelector("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  follow(link);
});
chooser.addEventListener("change", () => choose({ subject: chooser.value }));
input.addEventListener("input", () => choose({ find: input.value }));
addEventListener("popstate", (event) => openAddress(event.state));
document.addEventListener("toggle", (event) => showMarked(event.target), true);
document.body.classList.add("scripted");
all(".result[open]").forEach(showMarked);
openAddress(history.state);
