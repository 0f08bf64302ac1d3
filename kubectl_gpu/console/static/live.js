// The server draws every page. This script only fetches the page for the present address again and
// again, and changes what differs, so that focus, selection and half-typed text stay as they are.

const EVERY_MS = 500;
const PATIENCE_MS = 10000;

let shown = "";
let timer = 0;
let isFetching = false;
let hasMoved = false; // The address has changed since the page was last drawn.

// What a row or a link stands for. Its element is never reused for another, so focus stays with it.
function keyOf(node) {
  return node.id || node.dataset?.key || "";
}

function isAlike(old, fresh) {
  return old.nodeName === fresh.nodeName && keyOf(old) === keyOf(fresh);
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
  const keys = new Set(wanted.map(keyOf));
  const byKey = new Map();
  for (const child of [...old.childNodes]) {
    if (!isKept(child) || (keyOf(child) && !keys.has(keyOf(child)))) child.remove();
    else if (keyOf(child)) byKey.set(keyOf(child), child);
  }
  let next = old.firstChild;
  for (const child of wanted) {
    const match = next && isAlike(next, child) ? next : byKey.get(keyOf(child));
    byKey.delete(keyOf(child));
    if (!match || !isAlike(match, child)) {
      old.insertBefore(child, next);
      continue;
    }
    // Moving an element takes the focus from it, so those before it make way instead.
    if (match.contains(document.activeElement)) {
      while (next !== match) {
        const inTheWay = next;
        next = next.nextSibling;
        old.append(inTheWay);
      }
    }
    if (match === next) next = next.nextSibling;
    else old.insertBefore(match, next);
    update(match, child);
  }
  while (next) {
    const unwanted = next;
    next = next.nextSibling;
    unwanted.remove();
  }
}

// The line breaks between a template's rows would stand in the way of matching rows by their keys.
function isKept(node) {
  if (node.nodeType === Node.ELEMENT_NODE || node.nodeValue.trim()) return true;
  return !node.nextSibling?.id;
}

// Where the focus is, in a form that outlasts its element.
function focusedPlace() {
  const element = document.activeElement;
  return { within: element.closest("[id]")?.id, key: element.dataset.key };
}

function focusAgain({ within, key }) {
  const around = document.getElementById(within);
  const found = key ? around?.querySelector(`a[data-key="${CSS.escape(key)}"]`) : around;
  found?.focus({ preventScroll: true });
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
  const focused = focusedPlace();
  update(document.getElementById("page"), fresh.getElementById("page"));
  fillFilters();
  if (hasMoved && history.state) {
    window.scrollTo(0, history.state.scrollY);
    focusAgain(history.state.focused);
  } else if (document.activeElement === document.body) {
    focusAgain(focused);
  }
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
    if (answer.ok && address === location.href && (html !== shown || hasMoved)) draw(html);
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
  // Back returns to the same place on the page.
  history.replaceState({ scrollY: window.scrollY, focused: focusedPlace() }, "");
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

history.scrollRestoration = "manual";
refresh();
