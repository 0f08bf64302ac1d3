// The server draws every page. This script only fetches the page for the present address again and
// again, and changes what differs, so that focus, selection and half-typed text stay as they are.

const EVERY_MS = 500;
const PATIENCE_MS = 10000;

let shown = "";
let timer = 0;
let isFetching = false;
let hasMoved = false; // The address has changed since the page was last drawn.

function isAlike(old, fresh) {
  return old.nodeName === fresh.nodeName && old.id === fresh.id;
}

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  // A list that is open would close if its options changed.
  if (old.nodeName !== "SELECT" || old !== document.activeElement) updateChildren(old, fresh);
}

function updateChildren(old, fresh) {
  const wanted = [...fresh.childNodes].filter(isKept);
  const ids = new Set(wanted.map((child) => child.id));
  for (const child of [...old.childNodes]) {
    if (!isKept(child) || (child.id && !ids.has(child.id))) child.remove();
  }
  let next = old.firstChild;
  for (const child of wanted) {
    if (next && isAlike(next, child)) {
      update(next, child);
      next = next.nextSibling;
    } else {
      old.insertBefore(child, next);
    }
  }
  while (next) {
    const unwanted = next;
    next = next.nextSibling;
    unwanted.remove();
  }
}

// The line breaks between a template's rows would stand in the way of matching rows by their ids.
function isKept(node) {
  return node.nodeType === Node.ELEMENT_NODE || !(node.nextSibling?.id && !node.nodeValue.trim());
}

function fillFilters() {
  const query = new URLSearchParams(location.search);
  for (const field of document.getElementById("filters")?.elements ?? []) {
    if (field !== document.activeElement) field.value = query.get(field.name) ?? "";
  }
}

function draw(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html");
  document.title = fresh.title;
  update(document.getElementById("page"), fresh.getElementById("page"));
  fillFilters();
  // A link that was followed may be gone, and the keyboard would then start from the top again.
  if (hasMoved && document.activeElement === document.body) {
    document.getElementById("main").focus({ preventScroll: true });
  }
  shown = html;
  hasMoved = false;
}

async function refresh() {
  clearTimeout(timer);
  if (isFetching || document.hidden) return;
  const address = location.href;
  let isReachable = false;
  isFetching = true;
  try {
    const answer = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const html = await answer.text();
    isReachable = answer.ok;
    if (answer.ok && (html !== shown || hasMoved)) draw(html);
  } catch {
    // The notice below says so, and the next try may succeed.
  }
  isFetching = false;
  document.getElementById("gone").hidden = isReachable;
  document.body.classList.toggle("gone", !isReachable);
  timer = setTimeout(refresh, address === location.href ? EVERY_MS : 0);
}

function onMove() {
  hasMoved = true;
  refresh();
}

function applyFilters(form) {
  const query = new URLSearchParams(location.search);
  query.delete("page");
  for (const { name, value } of form.elements) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  history.replaceState(null, "", `./${query.size ? "?" : ""}${query}`);
  refresh();
}

document.addEventListener("input", (event) => applyFilters(event.target.form));
document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("visibilitychange", refresh);
window.addEventListener("popstate", () => {
  if (!location.hash) document.activeElement.blur();
  onMove();
});

document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="./"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  window.scrollTo(0, 0);
  onMove();
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[name=q]");
  if (event.key === "/" && search && !event.target.matches("input")) {
    event.preventDefault();
    search.focus();
  }
});

refresh();
