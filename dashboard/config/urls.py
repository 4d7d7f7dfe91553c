"""Every route needs a line in `dashboard.auth.access`."""

from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path

from dashboard.api.v1 import api
from dashboard.config import alert_urls
from dashboard.views import (
    account,
    activity,
    backfill,
    controls,
    dags,
    deployments,
    export,
    findings,
    health,
    metrics,
    overview,
    passwords,
    plans,
    preferences,
    repairs,
    report,
)

handler500 = health.server_error

urlpatterns = [
    path("", overview.overview, name="overview"),
    path("backfills/<int:pk>/", backfill.backfill_page, name="backfill"),
    path("backfills/<int:pk>/report/", report.report_page, name="report"),
    path("backfills/<int:pk>/report.<slug:extension>", report.report_file, name="report_file"),
    path("backfills/dismiss/", overview.dismiss, name="dismiss"),
    path("backfills/undismiss/", overview.dismiss, {"undo": True}, name="undismiss"),
    path("backfills/<int:pk>/<slug:kind>/", controls.control, name="control"),
    path("backfills/<int:pk>/runs.<slug:extension>", export.export, name="export"),
    path("backfills/new/", plans.new_backfill, name="new_backfill"),
    path("backfills/new/dag/", plans.dag_details, name="dag_details"),
    path("backfills/new/dags/", plans.dag_names, name="dag_names"),
    path("plans/<int:pk>/", plans.plan_page, name="plan"),
    path("plans/<int:pk>/launch/", plans.launch, name="launch"),
    path("activity/", activity.activity, name="activity"),
    path("activity/<int:pk>/", activity.action_page, name="action"),
    path("activity/<int:pk>/answer/", activity.answer, name="answer"),
    path("dags/", dags.dag_list, name="dags"),
    path("dags/<int:pk>/", dags.dag_page, name="dag"),
    path("findings/", findings.finding_list, name="findings"),
    path("findings/acknowledge/", findings.acknowledge_storm, name="acknowledge_storm"),
    path("findings/unacknowledge/", findings.unacknowledge_storm, name="unacknowledge_storm"),
    path("findings/<int:pk>/acknowledge/", findings.acknowledge, name="acknowledge"),
    path("findings/<int:pk>/unacknowledge/", findings.unacknowledge, name="unacknowledge"),
    path("findings/<int:pk>/repair/", repairs.repair, name="repair"),
    path("deployments/", deployments.deployment_list, name="deployments"),
    path("deployments/new/", deployments.connect_form, name="connect"),
    path("deployments/<int:pk>/", deployments.connect_form, name="edit_deployment"),
    path("deployments/<int:pk>/remove/", deployments.remove, name="remove_deployment"),
    path("preferences/", preferences.preferences, name="preferences"),
    path("login/", LoginView.as_view(template_name="login.html"), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("account/", account.account, name="account"),
    path("account/tokens/new/", account.new_token, name="new_token"),
    path("account/tokens/<int:pk>/revoke/", account.revoke_token, name="revoke_token"),
    path("account/password/", passwords.Change.as_view(), name="password_change"),
    path("reset/", passwords.Reset.as_view(), name="password_reset"),
    path("reset/sent/", passwords.ResetSent.as_view(), name="password_reset_done"),
    path("reset/<uidb64>/<token>/", passwords.ResetConfirm.as_view(), name="password_reset_confirm"),
    *alert_urls.urlpatterns,
    path("healthz", health.healthz, name="healthz"),
    path("readyz", health.readyz, name="readyz"),
    path("loops/", health.loops_banner, name="loops"),
    path("metrics", metrics.metrics, name="metrics"),
    path("api/v1/", api.urls),
    path("admin/", admin.site.urls),
]
