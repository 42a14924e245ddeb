async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).blob();
}

async function save(button) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await unpacked(button.dataset.packed));
  link.download = button.dataset.save;
  link.click();
}

async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code); // It stays selected where the clipboard is refused.
  await navigator.clipboard?.writeText(code.textContent).catch(() => {});
}

function printAlone(button) {
  button.closest("figure").classList.add("printed");
  print();
}

/** Opens the folds around a link's target. Not every browser does. */
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  for (let node = target; node; node = node.parentElement) {
    if (node instanceof HTMLDetailsElement) node.open = true;
  }
  target?.scrollIntoView();
}

addEventListener("click", ({ target }) => {
  if (target.matches("[data-save]")) save(target);
  if (target.matches("[data-copy]")) copy(target);
  if (target.matches("[data-print]")) printAlone(target);
  if (target.matches("a[href^='#']")) reveal(target.hash);
});
addEventListener("hashchange", () => reveal(location.hash));
reveal(location.hash);

// Paper cannot be unfolded. The raw settings stay folded, since they run to many pages.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = document.querySelectorAll("details:not([open], :has(> pre))");
  for (const fold of unfolded) fold.open = true;
});
addEventListener("afterprint", () => {
  for (const fold of unfolded) fold.open = false;
  document.querySelector(".printed")?.classList.remove("printed");
});
