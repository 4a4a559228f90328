"use strict";

const phases = [...document.querySelectorAll(".phase")];
const tabs = [...document.querySelectorAll("[role=tab]")];

function show(chosen) {
  phases.forEach((phase, n) => (phase.hidden = n !== chosen));
  tabs.forEach((tab, n) => tab.setAttribute("aria-selected", n === chosen));
}

// Pointing at a kernel anywhere lights it up everywhere.
function light(phase, name) {
  if (phase.dataset.lit === name) return;
  phase.dataset.lit = name;
  phase.classList.toggle("pointing", name !== "");
  for (const element of phase.querySelectorAll("[data-kernel]")) {
    const names = (element.dataset.takers || element.dataset.kernel).split(" ");
    element.classList.toggle("lit", names.includes(name));
  }
}

for (const phase of phases) {
  phase.addEventListener("mouseover", ({ target }) => {
    const found = target.closest(".facts") ? null : target.closest("[data-kernel]");
    light(phase, found ? found.dataset.kernel : "");
  });
  phase.addEventListener("mouseleave", () => light(phase, ""));
  phase.addEventListener("click", ({ target }) => {
    const found = target.closest("[data-kernel]");
    if (!found || found.matches(".kernel")) return;
    const row = phase.querySelector(`.kernel[data-kernel="${found.dataset.kernel}"]`);
    row.open = true;
    row.scrollIntoView({ behavior: "smooth", block: "start" });
  });
}

document.querySelector("#theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme || usual) === "dark" ? "light" : "dark";
});

tabs.forEach((tab, n) => tab.addEventListener("click", () => show(n)));
document.querySelector("nav").hidden = false;
show(0);
