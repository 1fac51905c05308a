// The entry point, which comes last in the module: unpacks the report's data and draws each
// section.

const report = await unpack("run");
const [firstRun] = report.runs;

document.title = `${firstRun.name} · arc-train`;
byId("name").textContent = firstRun.name;
byId("about").textContent = firstRun.model ?? "";
fill(byId("notes"), {}, report.notes.map((note) => html("li", {}, note)));

drawVerdicts(report.runs);
drawFindings(report.runs);
drawRunComparison(report.runs, report.settings);
drawCurves(report.runs);
drawCheckpoints(report.runs, (task, source) => episodeBrowser.showTask(task, source));

// The episode browser may scroll to an episode, so it is created after every section above it.
const episodeBrowser = new EpisodeBrowser(report.episodes);

// The URL's fragment holds the episode browser's state, so the navigation links scroll without
// changing it.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  });
}
