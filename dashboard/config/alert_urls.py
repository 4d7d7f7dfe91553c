"""The routes of alerts."""

from django.urls import path

from dashboard.views import alerts

urlpatterns = [
    path("alerts/", alerts.my_alerts, name="alerts"),  # viewer
    path("alerts/subscriptions/<int:pk>/remove/", alerts.remove_subscription, name="remove_subscription"),  # viewer
    path("alerts/test/", alerts.send_test, name="test_mail"),  # viewer
    path("alerts/mail/", alerts.mail_list, name="mails"),  # viewer
    path("alerts/mail/<int:pk>/", alerts.mail_page, name="mail"),  # viewer
    path("alerts/silences/new/", alerts.new_silence, name="new_silence"),  # operator
    path("alerts/silences/<int:pk>/end/", alerts.end_silence, name="end_silence"),  # operator
    path("alerts/unsubscribe/<str:token>/", alerts.unsubscribe, name="unsubscribe"),  # public
]
