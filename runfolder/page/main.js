const report = await unpack("run");
const [run] = report.runs;
document.title = `${run.name} · arc-train`;
byId("name").textContent = run.name;
byId("about").textContent = run.model ?? "";
fill(byId("notes"), {}, report.notes.map((note) => html("li", {}, note)));
drawVerdicts(report.runs);
drawFindings(report.runs);
drawRuns(report.runs, report.settings);
drawCurves(report.runs);
drawCheckpoints(report.runs, (task, source) => browser.showTask(task, source));
// The browser may scroll to an episode, so it comes after all that stands above it.
const browser = new Browser(report.episodes);
// The address belongs to the episodes, so these links only scroll.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  });
}
