"""`mtid`. Each command imports its own work, so that `mtid data` runs without PyTorch."""

from mtid.cli import convert, data, evaluate, features, follow, models, tasks
from mtid_runtime.cli.command import new_app

app = new_app("Train and evaluate procedure planners.")
app.command("features")(features.features_command)
app.command("convert")(convert.convert_command)
app.command("data")(data.data_command)
app.command("train")(models.train_command)
app.command("guide")(models.guide_command)
app.command("tasks")(tasks.tasks_command)
app.command("eval")(evaluate.eval_command)
app.command("follow")(follow.follow_command)
app.command("import")(models.import_command)
app.command("settings")(models.settings_command)
