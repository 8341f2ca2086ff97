"use strict";

for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      headings.forEach((other) => (other.ariaSort = null));
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const rows = [...table.tBodies[0].rows].sort((one, other) => {
        const [a, b] = [one.cells[column], other.cells[column]];
        const [x, y] = [a.dataset.sort, b.dataset.sort];
        if (x === undefined || y === undefined) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
        return x === "" || y === "" ? (x === "") - (y === "") : sign * (x - y); // what is undefined goes last
      });
      rows.forEach((row) => table.tBodies[0].append(row));
    });
  });
}

for (const search of document.querySelectorAll("input[type=search]")) {
  search.addEventListener("input", () => {
    for (const row of search.nextElementSibling.querySelectorAll("tbody tr")) {
      row.hidden = !row.cells[0].textContent.toLowerCase().includes(search.value.toLowerCase());
    }
  });
}

for (const row of document.querySelectorAll("tr[data-label]")) {
  const button = document.createElement("button");
  button.append(...row.cells[0].childNodes);
  row.cells[0].append(button);
  row.addEventListener("click", () => {
    const drill = row.closest(".drill");
    const { label, predicted } = row.dataset;
    const figures = [...drill.querySelector("template").content.children].filter(
      ({ dataset }) => dataset.label === label && (predicted === undefined || dataset.predicted === predicted),
    );
    const caption = document.createElement("h4");
    const title = predicted === undefined ? `${label}, the worst first` : `${label}, taken for ${predicted}`;
    caption.textContent = figures.length ? title : `The page has no room for images of ${label}: see samples.csv`;
    const gallery = document.createElement("div");
    gallery.className = "gallery";
    gallery.append(...figures.map((figure) => figure.cloneNode(true)));
    const panel = row.closest(".scroll, .charts").nextElementSibling;
    panel.replaceChildren(caption, gallery);
    row.parentElement.querySelector(".current")?.classList.remove("current");
    row.classList.add("current");
    panel.scrollIntoView({ block: "nearest" });
  });
}

for (const figure of document.querySelectorAll(".triangle")) {
  const slider = figure.querySelector("input");
  const show = () => {
    figure.querySelector("output").value = slider.dataset.epochs.split(" ")[slider.value];
    for (const part of figure.querySelectorAll("[data-frame]")) {
      part.style.display = part.dataset.frame === slider.value ? "" : "none";
    }
  };
  slider.addEventListener("input", show);
  show();
}

for (const link of document.querySelectorAll("a[href^='#model-']")) {
  link.addEventListener("click", () => (document.querySelector(link.hash).open = true));
}

addEventListener("beforeprint", () => {
  const closed = [...document.querySelectorAll("details:not([open])")];
  closed.forEach((details) => (details.open = true));
  addEventListener("afterprint", () => closed.forEach((details) => (details.open = false)), { once: true });
});
