// Keeps the Lake tab up to date. Only what has changed is replaced, so scrolled lists, opened
// sections and selected text stay as the reader left them. The scheduler has escaped all text.
"use strict";

const REFRESH_MILLISECONDS = 2000;

/** Make the node `shown` like `fresh`, a node of the same kind from the newly fetched page. */
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);

  const freshIds = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...shown.children].filter((child) => child.id)) {
    if (freshIds.has(child.id)) byId.set(child.id, child);
    else child.remove();
  }
  let next = shown.firstChild;
  for (const child of [...fresh.childNodes]) {
    const isAlike = next && !next.id && next.nodeName === child.nodeName;
    const match = child.id ? byId.get(child.id) : isAlike && next;
    // Moving a node would reset its scrolling, so what lies before it is removed instead.
    while (match && next !== match && !next.id) next = removeAndStep(next);
    if (match && match === next) next = next.nextSibling;
    else shown.insertBefore(match || child, next);
    if (match) update(match, child);
  }
  while (next) next = removeAndStep(next);
}

/** Remove a node, and return the one that followed it. */
function removeAndStep(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

/** Fetch the page again and show what has changed, or say that the cluster does not answer. */
async function refresh() {
  if (!document.hidden) {
    let main = null;
    try {
      const response = await fetch("lake", { signal: AbortSignal.timeout(30000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      main = response.ok && page.querySelector("main:has(#progress)");
    } catch {
      // The notice below says so.
    }
    if (main) update(document.querySelector("main"), main);
    document.getElementById("offline").hidden = Boolean(main);
  }
  setTimeout(refresh, REFRESH_MILLISECONDS);
}

setTimeout(refresh, REFRESH_MILLISECONDS);
