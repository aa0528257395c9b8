// Follows the end of the conversation, unless the reader has scrolled up from it.

import { byId } from "./dom.js";

const scroller = byId("scroller");
let isFollowing = true;
/** The text stands still under a press, so that a button is still there when the press ends. */
let isHeld = false;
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

const follow = () => isFollowing && !isHeld && toEnd();

scroller.addEventListener("pointerdown", (event) => (isHeld = event.button === 0));
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => isHeld && setTimeout(() => [(isHeld = false), follow()]));

// The end also moves when the room for the text does.
const sizes = new ResizeObserver(follow);
[scroller, byId("messages")].forEach((node) => sizes.observe(node));
