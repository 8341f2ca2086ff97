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
