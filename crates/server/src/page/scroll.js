// Follows the end of the conversation, unless the reader has scrolled up from it.

import { byId } from "./dom.js";

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

export function toEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.addEventListener("scroll", () => {
  if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  lastTop = scroller.scrollTop;
});

// The end also moves when the room for the text does.
const sizes = new ResizeObserver(() => isFollowing && toEnd());
[scroller, byId("messages")].forEach((node) => sizes.observe(node));
