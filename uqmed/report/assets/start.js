// Ties the controls to the table and the viewer.

function openCase(index, structure = null) {
  if (index === undefined) return;
  showCase(index, structure);
  if (byId("worklist")) setAvailable("next-structure", nextToReview().length > 0);
  const place = table.listed.indexOf(index);
  showPage(place < 0 ? table.page : Math.floor(place / PAGE));
}

// Links are followed here, since a page that MLflow shows in a frame has no address to add an anchor to.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault();
  const target = byId(link.getAttribute("href").slice(1));
  if ("case" in link.dataset) openCase(Number(link.dataset.case), "structure" in link.dataset ? Number(link.dataset.structure) : null);
  if ("show" in link.dataset) {
    byId("search").value = "";
    byId("filter").value = link.dataset.show;
    listRows();
  }
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView();
});
byId("search").oninput = byId("filter").onchange = listRows;
byId("slice").oninput = drawSlice;
byId("structure").onchange = ({ target }) => openCase(viewer.index, target.value === "all" ? null : Number(target.value));
byId("previous-page").onclick = () => showPage(table.page - 1);
byId("next-page").onclick = () => showPage(table.page + 1);
byId("previous-case").onclick = () => openCase(neighbour(-1));
byId("next-case").onclick = () => openCase(neighbour(1));

if (byId("worklist")) startWorklist();
showHeadings();
listRows();
const first = Number(Object.keys(pictures)[0] ?? 0);
if (rows.length) openCase(first, byId("worklist") ? toReview(first)[0] : null);
