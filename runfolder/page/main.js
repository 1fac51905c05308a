const run = await unpack("run");
document.title = `${run.name} · arc-train`;
byId("name").textContent = run.name;
byId("about").textContent = run.model ?? "";
fill(byId("notes"), {}, run.notes.map((note) => html("li", {}, note)));
const browser = new Browser(run.episodes);
drawCurves(run.curves);
drawCheckpoints(run.sets, (task, source) => browser.showTask(task, source));
