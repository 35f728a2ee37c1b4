// The filters and the list of cases. Data reaches the page only through `textContent`.
"use strict";

const PAGE = 200;
const FACETS = ["kernel", "backend", "dtype", "model"];
const SEVERITY = ["crash", "timeout", "error", "fail", "flaky", "xpass", "xfail"];
const byId = (id) => document.getElementById(id);
const { groups, messages } = JSON.parse(byId("data").textContent);
const lowerMessages = messages.map((message) => message.toLowerCase());

const cases = groups.flatMap((group) =>
  group.cases.map(([label, status, bound, time, message, change]) => {
    const id = group.prefix + label;
    return { group, id, lowerId: id.toLowerCase(), status, bound, time, message, change };
  }),
);

const severity = ({ status }) => (SEVERITY.includes(status) ? SEVERITY.indexOf(status) : SEVERITY.length);
const ORDERS = {
  status: (a, b) => severity(a) - severity(b),
  bound: (a, b) => (b.bound ?? -1) - (a.bound ?? -1),
  time: (a, b) => b.time - a.time,
};
const sorted = {};
let matched = [];

function matching() {
  const text = byId("text").value.trim().toLowerCase();
  const statuses = byId("status").value.split(" ").filter(Boolean);
  const chosen = FACETS.map((facet) => [facet, byId(facet).value]).filter(([, value]) => value);
  const wanted = new Set(groups.filter((group) => chosen.every(([facet, value]) => group[facet] === value)));
  const named = new Set(groups.filter((group) => group.kernel.toLowerCase().includes(text)));
  const said = lowerMessages.map((message) => message.includes(text));
  const order = byId("order").value;
  sorted[order] ??= [...cases].sort(ORDERS[order]);
  return sorted[order].filter(
    (each) =>
      wanted.has(each.group) &&
      (!statuses.length || statuses.includes(each.status)) &&
      (named.has(each.group) || said[each.message] || each.lowerId.includes(text) || each.change === text),
  );
}

// Rows of the grid and causes of failure stay while one of their cases matches.
function hideUnmatched() {
  const filtering = ["text", "status", ...FACETS].some((id) => byId(id).value);
  const seen = new Map();
  for (const { group, status } of matched) {
    if (!seen.has(group.kernel)) seen.set(group.kernel, { models: new Set(), statuses: new Set() });
    seen.get(group.kernel).models.add(group.model);
    seen.get(group.kernel).statuses.add(status);
  }
  for (const element of document.querySelectorAll("[data-kernel]")) {
    const { kernel, model, status } = element.dataset;
    const found = seen.get(kernel);
    element.hidden = filtering && !(found?.models.has(model) || found?.statuses.has(status));
  }
}

function showMore() {
  const body = document.querySelector("#cases tbody");
  for (const each of matched.slice(body.rows.length, body.rows.length + PAGE)) {
    const row = body.insertRow();
    const bound = each.bound === null ? "" : `${Math.round(each.bound * 100).toLocaleString("en")}%`;
    const status = each.change ? `${each.status} (${each.change})` : each.status;
    for (const text of [status, each.id, each.group.model, bound, each.time, messages[each.message]]) {
      row.insertCell().textContent = text;
    }
    row.cells[0].className = each.status;
    row.cells[2].className = "quiet model";
  }
  byId("more").hidden = body.rows.length >= matched.length;
}

function refresh() {
  matched = matching();
  hideUnmatched();
  byId("matched").textContent = `${matched.length.toLocaleString("en")} of ${cases.length.toLocaleString("en")} cases`;
  document.querySelector("#cases tbody").replaceChildren();
  showMore();
}

byId("filters").addEventListener("input", refresh);
byId("filters").addEventListener("reset", () => setTimeout(refresh));
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("order").addEventListener("input", refresh);
byId("more").addEventListener("click", showMore);
byId("grid").addEventListener("click", (event) => {
  const tile = event.target.closest(".tile");
  if (!tile) return;
  const { kernel, model } = tile.closest("tr").dataset;
  for (const [facet, value] of Object.entries({ kernel, model, dtype: tile.dataset.dtype })) {
    byId(facet).value = value;
  }
  refresh();
  byId("grid").scrollIntoView();
});

byId("filters").hidden = byId("cases").hidden = false;
refresh();
