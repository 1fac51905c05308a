const run = await unpack("run");
document.title = `${run.name} · arc-train`;
byId("name").textContent = run.name;
byId("about").textContent = run.model ?? "";
fill(byId("notes"), {}, run.notes.map((note) => html("li", {}, note)));
const browser = new Browser(run.episodes);
drawCurves(run.curves);
drawCheckpoints(run.sets, (task, source) => browser.showTask(task, source));
// The address belongs to the episodes, so these links only scroll.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  });
}
