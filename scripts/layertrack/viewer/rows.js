// The commands that open Perfetto with the kernels in view, under their guides.

const ADDED_ROWS = "^(Step stages|Layer guide)";
const LIKELY_GPU_GROUPS = "(^| )(\\d|1[0-5])$"; // a GPU's pid is its device index
const WORKSPACE = "GPUs first";
// Heights in Perfetto. Its bars, its ruler, a group's heading and two stray rows are always there.
const FIXED_PX = 292;
const ROW_PX = 24;
const CLOSED_GROUP_PX = 40;

function startupCommands(pid) {
  const { gpus, hosts } = data.rows;
  const command = (name, ...args) => ({ id: `dev.perfetto.${name}`, args });
  const gpu = gpus.find((one) => one.pid === pid) ?? gpus[0];
  if (!gpu) {
    return [command("ExpandTracksByRegex", hosts.join("|") || LIKELY_GPU_GROUPS), command("PinTracksByRegex", ADDED_ROWS)];
  }
  const commands = [];
  // Perfetto puts the groups with most slices first, which are the hosts'. Only a workspace can have another order.
  const isMerged = gpus.length > 1;
  if (isMerged) {
    const inOrder = [gpu.group, ...gpus.filter((one) => one !== gpu).map((one) => one.group), ...hosts];
    commands.push(...inOrder.map((group) => command("CopyTracksToWorkspaceByRegex", group, WORKSPACE)));
    commands.push(command("SwitchWorkspace", WORKSPACE));
  }
  commands.push(command("ExpandTracksByRegex", gpus.map((one) => one.group).join("|")));
  // A pinned row shows twice, and in v52 brings an empty one along. So rows are pinned only where they would be hidden.
  const neededPx = FIXED_PX + (isMerged ? 0 : hosts.length * CLOSED_GROUP_PX) + (gpu.depth ?? Infinity) * ROW_PX;
  if (neededPx > byId("stage").clientHeight) commands.push(command("PinTracksByRegex", `${ADDED_ROWS}|${gpu.busiest}`));
  return commands;
}
