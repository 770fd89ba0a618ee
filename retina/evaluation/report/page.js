"use strict";
const PAGE_SIZE = 14;
const getElement = (id) => document.getElementById(id);
const classCounts = JSON.parse(getElement("class-counts").textContent);
const classSelect = getElement("class");
const slider = getElement("threshold");
const perClassCheckbox = getElement("per-class");
const visibleLimits = { "false-negatives": PAGE_SIZE, "false-positives": PAGE_SIZE, "label-errors": 2 * PAGE_SIZE };

function formatRatio(numerator, denominator) {
  return denominator ? (numerator / denominator).toFixed(2) : "–";
}

function isAboveThreshold(item) {
  const threshold = perClassCheckbox.checked ? classCounts[item.dataset.label].threshold : Number(slider.value);
  const score = Number(item.dataset.score);
  return score > 0 && score >= threshold;
}

// The gallery holds only a sample, so `totalCount` may exceed the count of its items.
function updateGallery(id, isIncluded, totalCount) {
  let includedCount = 0;
  for (const item of getElement(id).children) {
    const passesFilter = (classSelect.value === "" || item.dataset.label === classSelect.value) && isIncluded(item);
    if (passesFilter) includedCount += 1;
    item.hidden = !passesFilter || includedCount > visibleLimits[id];
  }
  totalCount ??= includedCount;
  const visibleCount = Math.min(includedCount, visibleLimits[id]);
  getElement(`${id}-count`).textContent = totalCount ? `${visibleCount} of ${totalCount}` : "none";
  document.querySelector(`[data-gallery=${id}]`).hidden = visibleCount === includedCount;
}

function updatePage() {
  const showsAllClasses = classSelect.value === "";
  const selectedCounts = showsAllClasses ? classCounts : [classCounts[classSelect.value]];
  if (perClassCheckbox.checked && !showsAllClasses) slider.value = selectedCounts[0].threshold;
  const hasSingleThreshold = !perClassCheckbox.checked || !showsAllClasses;
  getElement("threshold-value").textContent = hasSingleThreshold ? Number(slider.value).toFixed(2) : "–";

  // The last entry of each list is for the class's own threshold.
  const thresholdIndex = perClassCheckbox.checked ? -1 : Math.round(100 * slider.value);
  const sumCounts = (getCount) => selectedCounts.reduce((sum, counts) => sum + getCount(counts), 0);
  const gtCount = sumCounts((counts) => counts.gtCount);
  const truePositives = sumCounts((counts) => counts.truePositives.at(thresholdIndex));
  const falsePositives = sumCounts((counts) => counts.falsePositives.at(thresholdIndex));
  const precision = formatRatio(truePositives, truePositives + falsePositives);
  getElement("precision-recall").textContent = `precision ${precision}, recall ${formatRatio(truePositives, gtCount)}`;

  updateGallery("false-negatives", (item) => !isAboveThreshold(item), gtCount - truePositives);
  updateGallery("false-positives", isAboveThreshold, falsePositives);
  updateGallery("label-errors", () => true);
}

slider.addEventListener("input", () => (perClassCheckbox.checked = false));
document.addEventListener("input", updatePage);
for (const button of document.querySelectorAll("[data-gallery]")) {
  button.addEventListener("click", () => {
    visibleLimits[button.dataset.gallery] += 4 * PAGE_SIZE;
    updatePage();
  });
}
updatePage();
