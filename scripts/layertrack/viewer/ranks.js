// The list of a folder's ranks, and the way to the late one. Each rank is a page of its own.

const rankAddress = (rank, choice) => `?${new URLSearchParams({ rank })}${choice}`;

// The late rank's bad pass, if it is in this trace.
function latePass() {
  if (!data.late?.isHere) return undefined;
  const isItsStack = (stack) => STACK_KEYS.every((key) => stack[key] === data.late[key]);
  return data.passes.find((pass) => pass.index === data.late.pass && isItsStack(data.stacks[pass.stack]));
}

function startRanks() {
  const [list, button] = [byId("rank"), byId("late")];
  fill(list, data.ranks.map(([rank, isLate]) => [isLate ? `${rank} · late` : rank, rank]));
  list.hidden = !data.ranks.length;
  // Back may restore this page with the list as it was left.
  addEventListener("pageshow", () => (list.value = data.rank));
  list.value = data.rank;
  list.onchange = () => {
    const fields = new URLSearchParams(chosen.pass ? addressOf(chosen).slice(1) : "");
    fields.delete("gpu");
    location.assign(rankAddress(list.value, `#${fields}`));
  };

  const [late, pass] = [data.late, latePass()];
  if (!pass && !data.ranks.some(([rank]) => rank === late?.rank)) return;
  button.hidden = false;
  button.textContent = `Late: ${late.rank}, ${late.layer === null ? "" : `L${late.layer} of `}pass ${late.pass}`;
  button.onclick = () => {
    if (pass) return choose(pass, placeOfLayer(pass, late.layer));
    const fields = [...STACK_KEYS, "pass", "layer"].filter((key) => late[key] !== null).map((key) => [key, late[key]]);
    location.assign(rankAddress(late.rank, `#${new URLSearchParams(fields)}`));
  };
}
