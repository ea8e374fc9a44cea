const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const search = document.querySelector("search");

// Show the results, and the matrix's rows, that have the chosen verdict and every typed word.
function filter() {
  const verdict = search.querySelector("[aria-pressed=true]").dataset.verdict;
  const words = search.querySelector("input").value.toLowerCase().split(/\s+/);
  const fits = (own, name) =>
    (!verdict || own === verdict) && words.every((word) => name.toLowerCase().includes(word));

  for (const result of all(".result")) result.hidden = !fits(result.dataset.verdict, result.dataset.name);
  for (const table of all(".matrix table")) {
    const [head, ...rows] = table.rows;
    const columns = [...head.cells].map((cell) => cell.textContent);
    for (const row of rows) {
      const name = row.cells[0].textContent;
      row.hidden = ![...row.cells].some(
        (cell, index) => cell.className && fits(cell.classList[0], `${name} ${columns[index]}`),
      );
    }
  }
  const shown = ".result:not([hidden]), .matrix tbody tr:not([hidden])";
  for (const group of all("[data-group]")) group.hidden = !group.querySelector(shown);
  document.getElementById("nothing").hidden = Boolean(document.querySelector(shown));
  const filtering = Boolean(verdict || words.join(""));
  for (const section of all(".overview")) section.hidden = filtering;
  if (filtering) {
    const lists = all("details[data-group]:not([hidden])");
    if (lists.length <= 20) for (const list of lists) list.open = true;
  }
}

function choose(verdict) {
  for (const button of all("button", search)) {
    button.setAttribute("aria-pressed", button.dataset.verdict === verdict);
  }
  filter();
}

// A link opens what it points to. It is followed here, because a notebook's frame has no address.
function follow(event) {
  const link = event.target.closest("a");
  if (!link) return;
  event.preventDefault();
  const target = document.getElementById(link.hash.slice(1));
  if (target.closest("[hidden]")) {
    search.querySelector("input").value = "";
    choose("");
  }
  for (let at = target; at; at = at.parentElement) if (at.matches("details")) at.open = true;
  target.scrollIntoView();
  target.querySelector(":scope > summary")?.focus();
}

// Long token rows scroll sideways; start them at the first marked column.
function showMarked(result) {
  for (const rows of all(":scope > .body .scroll", result)) {
    const marked = rows.querySelector(".marked");
    if (marked) rows.scrollLeft = marked.offsetLeft - rows.clientWidth * 0.6;
  }
}

document.addEventListener("click", follow);
document.addEventListener("toggle", (event) => showMarked(event.target), true);
all(".result[open]").forEach(showMarked);
if (search) {
  search.hidden = false;
  search.querySelector("input").addEventListener("input", filter);
  for (const button of all("button", search)) {
    button.addEventListener("click", () => choose(button.dataset.verdict));
  }
}
