"""AutoBatchSizeHook and StepPlanHook: fitting a run to the device."""
