{
  const MILLISECONDS = 120;
  const GLOW = [240, 228, 66];
  const player = document.getElementById("player");
  const film = JSON.parse(player.dataset.film);
  const part = (selector) => player.querySelector(selector);
  const [choice, slider, gradient] = ["select", "[type=range]", "[type=checkbox]"].map(part);
  const strips = new Map();
  let timer = null;

  const reel = () => film.perturbed[choice.selectedIndex];
  const length = () => Math.min(film.clean.advantage.length, reel().advantage.length);

  function loaded(source) {
    if (!strips.has(source)) {
      const image = new Image();
      strips.set(source, new Promise((resolve) => (image.onload = () => resolve(image))));
      image.src = source;
    }
    return strips.get(source);
  }

  async function drawFrame(canvas, side, t) {
    const sources = [side.frames, side.saliency].map((own) => own[Math.floor(t / film.framesPerStrip)]);
    const images = await Promise.all(sources.map(loaded));
    const context = canvas.getContext("2d", { willReadFrequently: true });
    const [frame, saliency] = images.map((image) => {
      context.drawImage(image, 0, -(t % film.framesPerStrip) * film.height);
      return context.getImageData(0, 0, film.width, film.height);
    });
    for (let at = 0; gradient.checked && at < frame.data.length; at += 4) {
      const weight = saliency.data[at] / 255;
      GLOW.forEach((glow, channel) => (frame.data[at + channel] += weight * (glow - frame.data[at + channel])));
    }
    context.putImageData(frame, 0, 0);
  }

  /** Both sides share one scale. */
  function drawCurve(box, side, t) {
    const name = box.dataset.curve;
    const top = Math.max(...film.clean[name], ...reel()[name]) || 1;
    const points = side[name].slice(0, length()).map((value, step) => `${step},${1 - value / top}`);
    box.querySelector("svg").setAttribute("viewBox", `0 0 ${length() - 1} 1`);
    box.querySelector("polyline").setAttribute("points", points.join(" "));
    box.querySelector("line").setAttribute("transform", `translate(${t})`);
    box.querySelector("[data-value]").textContent = side[name][t] ?? "not finite";
  }

  function actionText(side, t) {
    if (!side.action) return "";
    if (!side.before) return `It picks action ${side.action[t]}.`;
    const [before, after] = [side.before[t], side.action[t]];
    return before === after
      ? `It picks action ${after}, as it would without the perturbation.`
      : `It picks action ${after}, in place of action ${before} without the perturbation.`;
  }

  function statusText(t) {
    const shared = reel().sharedFrames;
    if (t === 0 || t < shared) return "Both sides show the same moment of one game.";
    if (shared === null) return "The sides may be different games by now. This run did not keep their actions.";
    return `The two sides are different games now: they first acted differently at step ${film.start + shared - 1}.`;
  }

  function show() {
    slider.max = length() - 1;
    const t = slider.valueAsNumber;
    for (const [name, side] of Object.entries({ clean: film.clean, perturbed: reel() })) {
      const screen = part(`[data-side=${name}]`);
      drawFrame(screen.querySelector("canvas"), side, t);
      screen.querySelector("[data-action]").textContent = actionText(side, t);
      for (const box of screen.querySelectorAll("[data-curve]")) drawCurve(box, side, t);
    }
    slider.ariaValueText = `Step ${film.start + t}`;
    part("[data-status]").textContent = `Step ${film.start + t}. ${statusText(t)}`;
  }

  function move(steps) {
    slider.value = (slider.valueAsNumber + steps + length()) % length();
    show();
  }

  function setPlaying(isPlaying) {
    clearInterval(timer);
    timer = isPlaying ? setInterval(move, MILLISECONDS, 1) : null;
    part("[data-play]").textContent = isPlaying ? "Pause" : "Play";
    part("[data-status]").ariaLive = isPlaying ? "off" : "polite";
  }

  part("[data-play]").addEventListener("click", () => setPlaying(timer === null));
  for (const button of player.querySelectorAll("[data-move]")) {
    button.addEventListener("click", () => {
      setPlaying(false);
      move(Number(button.dataset.move));
    });
  }
  slider.addEventListener("input", () => setPlaying(false));
  player.addEventListener("input", show);
  show();
}
