// The 950's SIMT threads.
#pragma once
