// Building and updating elements. Strings only ever become text nodes.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Replaces only what differs, so that focus, selections and clicks survive a refresh.
function update(parent, children) {
  const focused = document.activeElement?.dataset.key;
  patch(parent, children);
  if (focused && document.activeElement.dataset.key !== focused) {
    document.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
}

function patch(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) {
      parent.append(child);
    } else if (!old.cloneNode().isEqualNode(child.cloneNode())) {
      old.replaceWith(child);
    } else if (!old.isEqualNode(child)) {
      patch(old, [...child.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) {
    parent.lastChild.remove();
  }
}

const count = (number) => number.toLocaleString("en");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const timeOfDay = (time) => new Date(time).toLocaleTimeString("en-GB");

function duration(seconds) {
  if (seconds < 59.5) {
    return seconds > 0 && seconds < 1 ? `${Math.round(seconds * 1000)}ms` : `${+seconds.toFixed(1)}s`;
  }
  const whole = Math.round(seconds);
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const shown = parts.slice(parts.findIndex(([amount]) => amount >= 1)).slice(0, 2);
  return shown.filter(([amount]) => amount >= 1).map(([amount, unit]) => Math.floor(amount) + unit).join(" ");
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${count(+(bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
